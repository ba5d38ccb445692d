# @package _global_
# Ten noisy points: training loss falls while held-out loss rises
defaults:
  - /recipe/toy
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(5)
