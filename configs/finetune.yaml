method: finetune
views: crop
large_views: 1
small_views: 0
opt: adamw
base_lr: 0.008
wd: 0.05
smoothing: 0.1
