"""`detect`: a box around each object."""
