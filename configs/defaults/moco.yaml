# MoCo v2's defaults (He and others, Chen and others, 2020). The queue and the momentum are fitted too.
# The model, batch, input size, length and optimizer are fitted to the data.
method: moco
proj_dim: 128
proj_hidden: 512

flags:
  queue_size: {type: int, least: 1, help: the number of earlier keys that serve as negatives}
  symmetric: {type: bool, default: false, help: both views are queries and keys}
  batch_negatives: {type: bool, default: false, help: "the batch's other keys are negatives too"}
  eqco_alpha: {type: float, above: 0, help: make the queue act like one of this length}
