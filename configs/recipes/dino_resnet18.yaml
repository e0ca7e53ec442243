# What DINO adds on a ResNet, tuned on ResNet-18 for runs of hundreds or a few thousand steps.
# In so short a run, learned prototypes turn away from the embeddings, and every target becomes uniform. Fixed ones
# that surround a narrow, centred embedding cannot. The published small crops often miss a small image's subject.
method: dino
resnet_start: pooling
proj_dim: 64
proj_out_bn: true
freeze_prototypes: 1
small_crop: [0.3, 0.8]
opt: muon_light
