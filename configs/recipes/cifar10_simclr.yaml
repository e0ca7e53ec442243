# SimCLR on CIFAR-10 for 1,000 epochs. Source: solo-learn's recipe, for which it reports 90.74 linear top-1.
# That is a GPU's work, and has not been run here. On a CPU, use cifar10_fast.
method: simclr
model: resnet18
stem: small
input_size: 32
bs: 256
ep: 1000
wp_ep: 10
opt: lars
base_lr: 0.4
wd: 1.0e-4
proj_hidden: 2048
proj_dim: 256
temperature: 0.2
