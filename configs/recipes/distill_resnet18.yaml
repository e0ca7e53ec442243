# What distillation adds on a new ResNet-18, the default, unless --opt or --base_lr is given.
method: distill
resnet_start: pooling
opt: muon_light
