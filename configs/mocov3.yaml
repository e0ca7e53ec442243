# MoCo v3's defaults. The model, batch, input size and length are fitted to the data.
method: mocov3
opt: adamw
base_lr: 0.016
wd: 0.05
