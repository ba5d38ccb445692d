# @package _global_
# Stopping when validation accuracy stops improving, and keeping the best weights
defaults:
  - /recipe/images
  - _self_

lr: 5e-4
epochs: 200

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      patience: null,20
      select: last,best
      seed: range(5)
