"""A number for each image: a grade or a measurement."""
