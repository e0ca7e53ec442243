# SparK's defaults, for a few hundred to a few hundred thousand images. The model, batch, input size, length,
# decoder width and rate are fitted to the data. The optimizer's defaults are in models/methods/spark/method.py.
method: spark
views: crop
large_views: 1
small_views: 0
mask: 0.6

title: SparK and MAE
flags:
  mask: {type: float, default: 0.6, above: 0, below: 1, help: the share of patches hidden}
  decoder_width: {type: int, least: 32, help: "the decoder's width; SparK's first"}
