"""A class for each pixel: `segment`."""
