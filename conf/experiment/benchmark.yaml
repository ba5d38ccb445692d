# @package _global_
# A paper's main table: five methods on four data sets, at three training sizes
# To add a method of your own, select it with a strength of 0, and list its strengths under `alone`.
defaults:
  - override /optimizer: adamw
  - override /scheduler: cosine
  - _self_

data: {val_size: 100, test_size: 0.4, normalize: true}
hidden: [128, 128]
dropout: 0
weight_decay: 0
lr: 3e-3
batch_size: 40
epochs: 100
val_every: 5
keep_last: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:  # the conditions and the seeds
      data: fashion_mnist,digits,breast_cancer,diabetes
      data.train_size: 40,80,160
      seed: range(10)
    alone:   # the methods, one at a time
      dropout: 0.1,0.3,0.6
      input_dropout: 0.1,0.2,0.4
      input_noise: 0.3,1,2
      mixup: 0.1,0.3,1
      weight_decay: 0.3,1,3
