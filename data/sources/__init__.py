"""Where images are: folders, lists, archives and packed copies, behind one index."""
