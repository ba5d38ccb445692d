# @package _global_
# The same ten points, with and without dropout
defaults:
  - /recipe/toy
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dropout: 0,[0.4,0.2]
      seed: range(5)
