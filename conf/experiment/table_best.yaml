# @package _global_
# The best recipe for a table that a search found: a deeper ensemble, trained for a few minutes
defaults:
  - override /data: table
  - _self_

members: 8
hidden: [128, 128, 128]
dropout: 0.15
lr: 0.02
weight_decay: 0.1
swap_noise: 0.02

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(1,6)  # the search used seed 0
