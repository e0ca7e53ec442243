"""TIFF: any depth, any number of bands, and scenes too large to hold whole."""
