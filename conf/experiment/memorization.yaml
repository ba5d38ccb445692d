# @package _global_
# A network learns its training labels even when they are random
defaults:
  - /recipe/images
  - _self_

hidden: [124, 64]
activation: leaky_relu
lr: 5e-3
momentum: 0.9
epochs: 200

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data.label_noise: 0,0.15,1
      seed: range(5)
