"""What the tasks `labels` and `numbers` share: a linear head that gives a row of values for each image."""
