"""Tables of any format: their rows, and which column says what."""
