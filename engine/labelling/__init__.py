"""What `select` does: choosing the images, and writing them down."""
