# @package _global_
# The learning rate as a regulariser
defaults:
  - /recipe/images
  - _self_

data: {train_size: 250}
epochs: 20

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      lr: 5e-4,1e-3,5e-3
      seed: range(5)
