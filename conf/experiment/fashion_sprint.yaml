# @package _global_
# Within one percentage point of fashion_record, in under a minute a run on two cores
defaults:
  - override /optimizer: adamw
  - override /scheduler: warmup_linear
  - override /augment: shift
  - _self_

augment: {crop: {p: 0.7}}
data: {normalize: whiten, val_size: 1000}  # the last weights are kept, so validation selects nothing
hidden: [512, 256, 128]
activation: gelu
batch_norm: true
dropout: 0
cutmix: 0.5
lr: 3e-3
weight_decay: 0.2
batch_size: 512
epochs: 38
val_every: 10
select: last
precision: bf16-mixed  # on a CPU with no bf16 instructions, precision=32 is much faster

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(1,6)  # the search used seed 0
