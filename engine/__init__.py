"""What joins data and models: the commands, training, evaluation, reports and exports."""
