# Finetuning's defaults for this target. The rate, the length, what is frozen, flips and turns follow from the labels.
# The command's flags are declared in ../classes/defaults.yaml.
method: finetune
views: crop
large_views: 1
small_views: 0
ema: 0.99
opt: adamw
