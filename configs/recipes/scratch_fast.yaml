# What `auto` trains from nothing: a small network, by SimCLR on four small crops. Its scores: docs/benchmarks.md.
method: simclr
model: ws_quick40
input_size: 32
large_views: 0
small_views: 4
small_size: 16
blur_p: 0
bs: 64
sbn: true
proj_hidden: 256
ep: 10
