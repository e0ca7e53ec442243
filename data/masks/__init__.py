"""Mask files, and what their values mean."""
