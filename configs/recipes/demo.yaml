# `make demo`: SimCLR on small crops of the bundled cut of Fashion-MNIST, scored on all of it. A demo, not a benchmark.
# Its time and scores: docs/benchmarks.md.
method: simclr
model: ws_quick32
large_views: 0
small_views: 3
small_size: 20
small_crop: [0.2, 0.8]
brightness: 0.6
contrast: 0.6
temperature: 0.2
bs: 64
ep: 8
eval_images: 9000
eval_every: 0
