# MoCo v2 on STL-10's 100,000 unlabelled images, at 96 px; give the labelled ones as --eval_path. Adapted from MoCo v2's
# ImageNet recipe, with a queue and a momentum that suit fewer images. It has not been run here.
method: moco
model: ws_resnet18
input_size: 96
views: photos
bs: 256
ep: 200
wp_ep: 5
opt: sgd
base_lr: 0.06
wd: 5.0e-4
queue_size: 16384
momentum: 0.99
temperature: 0.2
resnet_start: timm
batch_negatives: false
proj_out_bn: false
symmetric: false
