# MoCo v2's published ImageNet recipe (Chen and others, 2020), for which its authors report 67.5 linear top-1 at 200
# epochs. Here the ResNet-50 is weight-standardized, unlike in mocov2. It has not been run here.
method: moco
model: ws_resnet50
input_size: 224
views: photos
bs: 256
bn_group_size: 32
ep: 200
wp_ep: 0
opt: sgd
base_lr: 0.03
wd: 1.0e-4
queue_size: 65536
momentum: 0.999
temperature: 0.2
proj_hidden: 2048
proj_dim: 128
proj_norm: none
batch_negatives: false
proj_out_bn: false
symmetric: false
