"""What `segment` needs beside the loop: its data, its predictions and its scores."""
