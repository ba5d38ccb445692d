# @package _global_
# Options shared by the two toy experiments: a network far too large for its ten points.
defaults:
  - override /data: toy
  - override /optimizer: adam

hidden: [300, 500]
activation: leaky_relu
dropout: 0
lr: 1e-4
epochs: 10000
val_every: 50
select: last
