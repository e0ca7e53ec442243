"""Boxes as labelling tools export them. `opening.py` is the way in, and `stored.py` gives an image's boxes."""
