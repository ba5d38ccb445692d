# @package _global_
# The best plain MLP that a search found, within ten minutes a run on two Zen 5 cores
defaults:
  - override /optimizer: adamw
  - override /scheduler: warmup_linear
  - override /augment: shift
  - _self_

data: {normalize: whiten, val_size: 1000}  # the last weights are kept, so validation selects nothing
hidden: [1280, 384, 192]
activation: gelu
batch_norm: true
dropout: 0
cutmix: 0.7
mixup: 0.15
lr: 3.3e-3
weight_decay: 0.12
batch_size: 512
epochs: 300
val_every: 10
select: last
precision: bf16-mixed  # on a CPU with no bf16 instructions, precision=32 is much faster

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(1,6)  # the search used seed 0
