# DINO's defaults (Caron and others, 2021). The views, the head's size and the momentum are fitted too.
# The model, batch, input size, length and optimizer are fitted to the data.
method: dino
temperature: 0.1
proj_layers: 3
momentum_end: 1.0

flags:
  prototypes: {type: int, least: 2, help: "the number of the head's outputs"}
  teacher_temperature: {type: float, default: 0.04, above: 0, help: "at the start; --temperature is the student's"}
  teacher_temperature_end: {type: float, default: 0.04, above: 0, help: from 30% of the run on}
  freeze_prototypes: {type: float, least: 0, most: 1, help: the share of the run before the last layer learns}
  ibot: {type: float, default: 0.0, least: 0, help: "the weight of iBOT's loss on masked patches; for ViTs"}
  koleo: {type: float, default: 0.0, least: 0, help: "the weight of KoLeo, which spreads the features out"}
