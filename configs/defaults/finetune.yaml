# Finetuning's defaults, for a few hundred to a few thousand labels. Results: docs/benchmarks.md.
method: finetune
features: last
views: crop
crop: [0.5, 1.0]
large_views: 1
small_views: 0
auto_augment: rand-m5-n1-mstd0.5
smoothing: 0.1
ema: 0.99
opt: adamw
ep: 40

title: Finetuning
flags:
  mixup: {type: float, default: 0.0, least: 0, help: "mixup's alpha"}
  cutmix: {type: float, default: 0.0, least: 0, help: "cutmix's alpha"}
  smoothing: {type: float, default: 0.0, least: 0, below: 1, help: label smoothing}
  erase_p: {type: float, default: 0.0, least: 0, most: 1, help: chance of random erasing}
  ema: {type: float, default: 0.0, least: 0, below: 1, help: decay of the weight average; 0 means none}
