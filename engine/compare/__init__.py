"""The compare command's parts: several weights, scored side by side on the same draws of labels."""
