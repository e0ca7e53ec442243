# What distillation adds on a new ResNet.
method: distill
resnet_start: pooling
opt: muon_light
