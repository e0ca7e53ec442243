"""Targets that are more than a class: several labels an image, or a number."""
