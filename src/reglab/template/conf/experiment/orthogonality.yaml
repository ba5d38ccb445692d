# @package _global_
# Do orthogonal weights help on 1,000 images?
defaults:
  - override /penalty: orthogonality

data: {train_size: 1000, val_size: 1000}
hidden: [128]
dropout: 0
lr: 0.1
batch_size: 64
epochs: 30

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      penalty.orthogonality.strength: 0,0.001,0.01
      seed: range(3)
