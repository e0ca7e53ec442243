"""Converting state dicts: other trainers' layouts, and folding weight standardization."""
