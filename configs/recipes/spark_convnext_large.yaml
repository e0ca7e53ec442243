# SparK's published ImageNet recipe for ConvNeXt-L. Source: github.com/keyu-tian/SparK, pretrain/utils/arg_util.py.
# Its authors report 85.4 top-1 after finetuning. It has not been run here.
method: spark
model: convnext_large
input_size: 224
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
views: crop
mask: 0.6
decoder_width: 768
dp: 0  # the model's default, 0.4
sbn: true
bs: 4096
ep: 1600
wp_ep: 40
opt: lamb
base_lr: 2.0e-4
ada: 0  # the model's default, 0.999
wd: 0.04
wde: 0.2
clip: 5
