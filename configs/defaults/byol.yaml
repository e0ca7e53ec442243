# BYOL's defaults (Grill and others, 2020). The momentum is fitted too.
# The model, batch, input size, length and optimizer are fitted to the data.
method: byol
proj_dim: 128
proj_hidden: 512
