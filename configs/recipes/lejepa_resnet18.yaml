# What LeJEPA adds on a ResNet, tuned on ResNet-18 for runs of hundreds or a few thousand steps.
method: lejepa
resnet_start: pooling
opt: muon_light
