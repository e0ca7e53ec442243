"""From files to batches: sources, decoding, views and loading."""
