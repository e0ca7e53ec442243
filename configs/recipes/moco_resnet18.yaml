# What MoCo adds on a ResNet. Without it, runs of hundreds or a few thousand steps collapse.
# Tuned on ResNet-18, in runs of under 500 steps.
method: moco
resnet_start: pooling
symmetric: true
batch_negatives: true
proj_out_bn: true
temperature: 0.15
opt: muon_light
