# The most kNN accuracy a minute on CIFAR-10 and a CPU, without labels: SimCLR with four 16 px crops of each image.
# Tuned here, in runs of 40 s, on a part of the training set.
method: simclr
model: ws_quick40
input_size: 32
large_views: 0
small_views: 4
small_size: 16
bs: 64
sbn: true
ep: 10
proj_hidden: 256
