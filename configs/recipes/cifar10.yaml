# MoCo v2 on CIFAR-10 for 1,000 epochs. Source: solo-learn's recipe, for which it reports 92.94 linear top-1.
# That is a GPU's work, and has not been run here. On a CPU, use cifar10_fast.
method: moco
model: resnet18
stem: small
input_size: 32
views: photos
bs: 256
ep: 1000
wp_ep: 10
opt: sgd
base_lr: 0.3
wd: 1.0e-4
symmetric: true
proj_hidden: 2048
proj_dim: 256
queue_size: 32768
temperature: 0.2
momentum: 0.99
momentum_end: 0.999
resnet_start: timm
batch_negatives: false
proj_out_bn: false
