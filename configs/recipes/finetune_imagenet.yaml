# SparK's published finetuning of ResNet-50 on ImageNet. Source: github.com/keyu-tian/SparK, whose authors report 80.6
# top-1. Cutmix, smoothing and the crop are the usual values. It has not been run here.
method: finetune
input_size: 224
resize: crop
features: last
freeze_bn: false
balance: false
flip_p: 0.5
rotate_p: 0
crop: [0.08, 1.0]
auto_augment: trivial
erase_p: 0.25
mixup: 0.1
cutmix: 1.0
smoothing: 0.1
dp: 0.05
ema: 0.9999
bs: 2048
ep: 300
wp_ep: 5
opt: lamb
base_lr: 0.002
layer_decay: 0.7
wd: 0.02
