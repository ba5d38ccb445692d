# @package _global_
# With and without dropout, on 100 images
defaults:
  - /recipe/images
  - _self_

hidden: [248, 210]
activation: leaky_relu
lr: 5e-3
momentum: 0.9
epochs: 200

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dropout: 0,[0.5,0.3]
      seed: range(5)
