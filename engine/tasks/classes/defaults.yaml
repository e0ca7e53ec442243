# Finetuning's defaults. The rate, the length, what is frozen, flips and turns follow from the labels. Every view shows
# the whole image, since a crop may cut away what gave it its label.
method: finetune
views: crop
large_views: 1
small_views: 0
smoothing: 0.1
balance: true
ema: 0.99
opt: adamw

title: Finetuning
summary: Train a classifier on labelled images, or resume.
also_takes: [folds, labels]
flags:
  balance: {type: bool, default: false, help: "every class counts alike, however few images it has"}
  mixup: {type: float, default: 0.0, least: 0, help: "mixup's alpha"}
  cutmix: {type: float, default: 0.0, least: 0, help: "cutmix's alpha"}
  smoothing: {type: float, default: 0.0, least: 0, below: 1, help: label smoothing}
  erase_p: {type: float, default: 0.0, least: 0, most: 1, help: chance of random erasing}
  ema: {type: float, default: 0.0, least: 0, below: 1, help: decay of the weight average; 0 means none}
