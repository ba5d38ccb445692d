# @package _global_
# No penalty, L1, L2 and both, on 100 images
# l1_proximal=true makes the small weights exactly zero.
defaults:
  - /recipe/images
  - _self_

lr: 5e-3
epochs: 150

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      l1: 0,0.001
      l2: 0,0.001
      seed: range(5)
