# BYOL's defaults. The model, batch, input size and length are fitted to the data.
method: byol
opt: adamw
base_lr: 0.016
wd: 0.05
