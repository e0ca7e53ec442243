# Detection's defaults. The input size, the views' size, the batch, rate, length and turns follow from the data. --ema
# is declared in ../classes/defaults.yaml. Results: docs/benchmarks.md.
method: detect
views: crop
crop: [0.4, 1.0]
jitter_p: 0.8
brightness: 0.2
contrast: 0.2
saturation: 0.2
hue: 0.01
large_views: 1
small_views: 0
views_on: loader
ema: 0.99

title: Detection
summary: Train a box around each object on images with boxes, or resume.
also_takes: [ema, labels]
flags:
  view_size: {type: int, least: 16, help: "the side of a training view, which shows a part of the input; by default from the boxes"}
