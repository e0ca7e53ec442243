"""A class for each image: `linear` and `finetune`."""
