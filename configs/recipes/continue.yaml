# Continue all layers of trained weights (--init_weight) on your own images. A new head at full rate would wreck them,
# so it learns alone at first, and the backbone then follows at a tenth of the rate.
# BatchNorm keeps its statistics: estimating them again on other images can cost more than training gains.
method: simclr
opt: adamw
freeze_bn: true
head_warmup: 0.1
backbone_lr_scale: 0.1
ep: 20
train_blocks: 0
large_views: 2
wd: 0.05
clip: 0
