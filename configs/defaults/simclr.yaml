# SimCLR's defaults (Chen and others, 2020), at the temperature that did best in short runs here.
# The model, batch, input size, length and optimizer are fitted to the data.
method: simclr
temperature: 0.1
proj_dim: 128
proj_hidden: 512
