"""`--init_weight`: reading weights from anywhere, and loading them into a network."""
