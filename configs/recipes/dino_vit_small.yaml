# DINO's published ImageNet recipe for ViT-S/16 (Caron and others, 2021), with one set of colour changes for all
# views. It has not been run here. DINOv2's additions are --ibot 1 --koleo 0.1.
method: dino
model: vit_small_patch16_224
input_size: 224
views: photos
large_views: 2
crop: [0.4, 1.0]
small_views: 8
small_size: 96
small_crop: [0.05, 0.4]
solarize_p: 0.1
dp: 0.1
bs: 1024
ep: 300
wp_ep: 10
opt: adamw
base_lr: 5.0e-4
wd: 0.04
wde: 0.4
clip: 3
momentum: 0.996
prototypes: 65536
proj_hidden: 2048
proj_norm: none
teacher_temperature_end: 0.07
