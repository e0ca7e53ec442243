# MAE's published ImageNet recipe for ViT-B/16 (He and others, 2022). It has not been run here.
method: mae
model: vit_base_patch16_224
input_size: 224
bs: 4096
ep: 800
wp_ep: 40
opt: adamw
base_lr: 1.5e-4
wd: 0.05
decoder_width: 512
decoder_depth: 8
