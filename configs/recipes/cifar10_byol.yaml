# BYOL on CIFAR-10 for 1,000 epochs. Source: solo-learn's recipe, for which it reports 92.58 linear top-1.
# That is a GPU's work, and has not been run here. On a CPU, use cifar10_fast.
method: byol
model: resnet18
stem: small
input_size: 32
bs: 256
ep: 1000
wp_ep: 10
opt: lars
base_lr: 1.0
wd: 1.0e-5
proj_hidden: 4096
proj_dim: 256
momentum: 0.99
momentum_end: 1.0
