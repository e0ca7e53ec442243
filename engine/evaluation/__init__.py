"""Running a frozen model over images, and scoring its features."""
