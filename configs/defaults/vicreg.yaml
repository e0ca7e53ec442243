# VICReg's defaults (Bardes, Ponce and LeCun, 2022).
# The model, batch, input size, length and optimizer are fitted to the data.
method: vicreg
proj_dim: 256
proj_hidden: 512
