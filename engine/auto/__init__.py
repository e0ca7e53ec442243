"""The search behind `auto`: which encoders are tried, how they are scored, and which of them are joined."""
