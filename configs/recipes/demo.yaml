# `make demo`: what won on CIFAR-10 (cifar10_fast), on the bundled cut of Fashion-MNIST. A demo, not a benchmark.
# Its time and scores: docs/benchmarks.md.
method: simclr
model: ws_quick32
large_views: 0
small_views: 4
small_size: 16
bs: 64
ep: 8
proj_hidden: 256
eval_images: 6000
eval_every: 312
