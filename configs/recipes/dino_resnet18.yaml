# What DINO adds on a ResNet-18, the default, unless --opt or --base_lr is given: for runs of hundreds or a few
# thousand steps. Its scores: docs/benchmarks.md.
method: dino
resnet_start: pooling
koleo: 0.1
opt: muon_light
