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
# The student is to become another network, so the rules that protect trained weights are turned off.
train_blocks: 0
freeze_bn: false
backbone_lr_scale: 1
head_warmup: 0
wd: 0.05
clip: 0
