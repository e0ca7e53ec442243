"""How a model is judged: one split, one probe, one score with its interval, and one verdict."""
