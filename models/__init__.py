"""Networks, losses and pretraining methods. They know nothing of files or logs."""
