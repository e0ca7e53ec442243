# What LeJEPA adds on a ResNet-18, the default, unless --opt or --base_lr is given: for runs of hundreds or a few
# thousand steps. Its scores: docs/benchmarks.md.
method: lejepa
resnet_start: pooling
opt: muon_light
