# Finetuning's defaults, for a few hundred to a few thousand labels. Results: docs/benchmarks.md.
method: finetune
views: crop
crop: [0.5, 1.0]
large_views: 1
small_views: 0
auto_augment: rand-m5-n1-mstd0.5
smoothing: 0.1
ema: 0.99
opt: adamw
ep: 40
