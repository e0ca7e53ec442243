# What `auto` does to a download in minutes: SimCLR on two small crops, with only the last blocks learning.
# Give --init_weight. Its scores: docs/benchmarks.md.
method: simclr
input_size: 168
large_views: 0
small_views: 2
small_size: 84
small_crop: [0.35, 1.0]
blur_p: 0
freeze_bn: true
temperature: 0.2
bs: 32
opt: adamw
base_lr: 0.016
backbone_lr_scale: 0.1
head_warmup: 0.05
wd: 0
clip: 1
ep: 5
