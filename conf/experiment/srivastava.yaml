# @package _global_
# The dropout paper's comparison on MNIST, shortened to fit a CPU: dropout, with L2 or with max-norm
defaults:
  - override /data: mnist
  - override /scheduler: warmup_linear
  - _self_

data: {val_size: 2000}
hidden: [512, 512, 512]
input_dropout: ${if:${dropout},0.2}
lr: 0.1
momentum: 0.9
epochs: 60  # at 20, dropout shows no gain yet
val_every: 10
select: last

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dropout: 0,0.5
      seed: range(5)
    alone:
      l2: 5e-5
      max_norm: 2
