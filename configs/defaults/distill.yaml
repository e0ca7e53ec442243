# Distillation's defaults. Mild views, since a cached target describes the whole image. The queue is fitted too.
# The model, batch, input size, length and optimizer are fitted to the data.
method: distill
views: crop
large_views: 1
small_views: 0
temperature: 0.07
proj_dim: 128

flags:
  teacher: {type: str, help: "the weights to learn from: whatever --init_weight takes"}
  teacher_cache: {type: bool, help: "the teacher reads each image once, and not every view"}
