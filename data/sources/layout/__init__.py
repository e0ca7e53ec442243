"""What a tree of paths means: masks, splits and classes. One set of rules serves every kind of source."""
