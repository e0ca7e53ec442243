"""What several tasks build on."""
