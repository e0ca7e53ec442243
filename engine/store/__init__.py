"""All that is kept on disk: the run folder, files of weights, the cache of features, and who may overwrite what."""
