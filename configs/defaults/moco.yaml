# MoCo v2's defaults (He and others, Chen and others, 2020). The queue and the momentum are fitted too.
# The model, batch, input size, length and optimizer are fitted to the data.
# Results: docs/benchmarks.md.
method: moco
temperature: 0.2
proj_dim: 128
proj_hidden: 512
