"""What `linear`, `finetune` and `predict` share: the linear head, its confidence, and cross-validation."""
