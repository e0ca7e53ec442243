"""What `select` and `label` do: choosing images, keeping the list of their labels, and the page on which to label."""
