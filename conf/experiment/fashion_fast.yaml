# @package _global_
# The default network and its 10 epochs, with the best options that a search found
defaults:
  - override /optimizer: adamw
  - override /scheduler: warmup_linear
  - _self_

data: {normalize: true}
lr: 2e-3
weight_decay: 0.023
dropout: 0
label_smoothing: 0.08
select: last

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(1,6)  # the search used seed 0
