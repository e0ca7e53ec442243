# Segmentation's defaults. The input size, batch, optimizer, length and turns follow from the data. --ema is declared in
# ../classes/defaults.yaml. Results: docs/benchmarks.md.
method: segment
views: crop
crop: [0.3, 1.0]
jitter_p: 0.8
brightness: 0.3
contrast: 0.3
saturation: 0.3
hue: 0.03
large_views: 1
small_views: 0
views_on: loader
ema: 0.99

title: Segmentation
summary: Train a class for each pixel on images with masks, or resume.
also_takes: [ema, labels]
flags:
  void: {type: str, help: "the value, R,G,B or class name of mask pixels that belong to no class, or none"}
  mask_values:
    type: str
    choices: [classes, objects]
    help: "whether each value in a mask is a class, or all but 0 are objects of one class; by default told from the data"
  mask_orientation:
    type: str
    choices: [upright, stored]
    help: "what the masks of images with an EXIF rotation were drawn on; by default told from the data"
