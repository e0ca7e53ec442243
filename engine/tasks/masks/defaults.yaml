# Segmentation's defaults. The input size, batch, rate, length and turns follow from the data. --ema is declared in
# ../classes/defaults.yaml. Results: docs/benchmarks.md.
method: segment
views: crop
crop: [0.4, 1.0]
jitter_p: 0.8
brightness: 0.2
contrast: 0.2
saturation: 0.2
hue: 0.02
large_views: 1
small_views: 0
views_on: loader
ema: 0.99
opt: adamw

title: Segmentation
summary: Train a class for each pixel on images with masks, or resume.
also_takes: [ema]
flags:
  void: {type: str, help: "the value or R,G,B of mask pixels that belong to no class, or none"}
