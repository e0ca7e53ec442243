# MoCo v2 as published (Chen, Fan, Girshick and He, 2020). Its authors report 67.5 linear top-1 on ImageNet, and 71.1
# with --ep 800. It has not been run here. Unlike in their code, biases and norms have no weight decay, and each
# block's last gain starts at zero.
method: moco
model: resnet50
resnet_start: timm
input_size: 224
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]

views: photos
large_views: 2
crop: [0.2, 1.0]
blur_p: 0.5

bs: 256
bn_group_size: 32  # their batch on each of 8 GPUs
ep: 200
wp_ep: 0
opt: sgd
base_lr: 0.03
wd: 1.0e-4

queue_size: 65536
momentum: 0.999
temperature: 0.2
symmetric: false
batch_negatives: false
proj_hidden: 2048
proj_dim: 128
proj_norm: none
proj_out_bn: false
