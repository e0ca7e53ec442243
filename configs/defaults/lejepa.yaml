# LeJEPA's defaults (Balestriero and LeCun, 2025). The views are fitted too.
# The model, batch, input size, length and optimizer are fitted to the data.
method: lejepa
proj_layers: 3
proj_hidden: 512
proj_dim: 64

flags:
  sigreg: {type: float, default: 0.05, least: 0, most: 1, help: "lambda, the Gaussian term's share of the loss"}
  sigreg_directions: {type: int, default: 256, least: 1, help: the random directions on which a step tests it}
