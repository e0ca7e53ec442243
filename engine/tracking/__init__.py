"""Sending a run's settings and metrics to wandb or mlflow."""
