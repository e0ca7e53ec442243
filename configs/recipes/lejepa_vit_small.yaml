# LeJEPA's published settings (Balestriero and LeCun, 2025), on a ViT-S/16. It has not been run here.
method: lejepa
model: vit_small_patch16_224
input_size: 224
views: photos
large_views: 2
crop: [0.3, 1.0]
small_views: 6
small_size: 96
small_crop: [0.05, 0.3]
bs: 512
ep: 100
opt: adamw
base_lr: 2.5e-4
wd: 0.05
proj_hidden: 2048
proj_dim: 512
sigreg: 0.05
sigreg_directions: 1024
