"""From pixels to a model's outputs. `predict`, `load_model`, scoring and the exports are all built on this."""
