# No method of its own: the flags that the joint-embedding methods share (models/methods/joint.py).
title: Joint-embedding methods
flags:
  temperature: {type: float, default: 0.2, above: 0, help: of the contrastive loss}
  momentum: {type: float, least: 0, most: 1, help: "of the key network's moving average"}
  momentum_end: {type: float, least: 0, most: 1, help: "where that momentum ends, along a cosine"}
  proj_layers: {type: int, default: 2, least: 0, help: "the projector's layers"}
  proj_hidden: {type: int, least: 1, help: "its hidden width, and the predictor's"}
  proj_dim: {type: int, default: 128, least: 1, help: its output width}
  proj_norm: {type: str, default: bn, choices: [none, bn, ln], help: its norm}
  proj_out_bn: {type: bool, default: false, help: end it with a BatchNorm that has no gain or bias}
  proj_ws: {type: bool, default: false, help: standardize the weights of its hidden layers}
