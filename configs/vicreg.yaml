# VICReg's defaults. The model, batch, input size and length are fitted to the data.
method: vicreg
opt: adamw
base_lr: 0.016
wd: 0.05
