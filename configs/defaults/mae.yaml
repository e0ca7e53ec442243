# MAE's defaults (He and others, 2022), for a few thousand to a few hundred thousand images. The model, batch, input
# size, length, decoder and rate are fitted to the data. --mask and --decoder_width are declared in spark.yaml.
method: mae
views: crop
crop: [0.2, 1.0]
large_views: 1
small_views: 0
mask: 0.75

flags:
  decoder_depth: {type: int, least: 1, help: "the decoder's blocks"}
