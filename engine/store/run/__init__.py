"""The run folder, and one module for each format stored in it."""
