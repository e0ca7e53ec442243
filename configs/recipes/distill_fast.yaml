# A fast student for a production line: ImageNet's ResNet-18 at 64 px. Give --teacher. Raise --input_size if what
# matters in your images is lost at that size. Its scores: docs/benchmarks.md.
method: distill
init_weight: timm:resnet18.a1_in1k
input_size: 64
teacher_cache: true
bs: 64
opt: adamw
base_lr: 0.008
ep: 8
