# Distillation as it is published for long runs on GPUs (Beyer and others, 2022): the teacher sees every view, blended
# as the student's is. Give --teacher. It has not been run here.
method: distill
model: resnet50
input_size: 224
crop: [0.08, 1.0]
teacher_cache: false
proj_dim: 384
queue_size: 8192
bs: 1024
ep: 300
opt: adamw
base_lr: 5.0e-4
wd: 0.01
clip: 1
