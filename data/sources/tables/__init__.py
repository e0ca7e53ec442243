"""Tables that name images: lists of paths, and the metadata files beside images."""
