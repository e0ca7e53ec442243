# Continue
method: moco
head_warmup: 0.1
backbone_lr_scale: 0.1
