# MoCo v3's defaults (Chen, Xie and He, 2021). The momentum is fitted too.
# The model, batch, input size, length and optimizer are fitted to the data.
method: mocov3
temperature: 0.2
proj_dim: 128
proj_hidden: 512
