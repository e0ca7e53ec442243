# Barlow Twins' defaults (Zbontar, Jing, Misra, LeCun and Deny, 2021). Lambda is the paper's; the projector is VICReg's here.
# The model, batch, input size, length and optimizer are fitted to the data.
method: barlowtwins
proj_dim: 256
proj_hidden: 512
flags:
  barlow_lambda: {type: float, default: 0.005, least: 0, help: "the weight of the correlations between different features, against that of each feature's agreement between views"}
