# Fast.
method: simclr
model: ws_mini32
large_views: 0
small_views: 4
small_size: 16
bs: 64
base_lr: 0.016
