# Continue from trained weights (--init_weight) on your own images. A new head at full rate would wreck them, so it
# learns alone at first, and the backbone then follows at a tenth of the rate.
# Measured on solar cells: docs/benchmarks.md.
method: simclr
opt: adamw
head_warmup: 0.1
backbone_lr_scale: 0.1
ep: 20
