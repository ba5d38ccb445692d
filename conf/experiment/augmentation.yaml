# @package _global_
# No augmentation, flips, crops and rotations, on 250 images
defaults:
  - /recipe/images
  - _self_

data: {train_size: 250}
lr: 1e-3
epochs: 250

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      augment: none,flips,crop,rotation
      seed: range(5)
