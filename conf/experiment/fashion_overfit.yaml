# @package _global_
# Few Fashion-MNIST images and many epochs, where dropout does help
data: {train_size: 1000}
lr: 0.1
batch_size: 100
epochs: 300
val_every: 10
select: last

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dropout: 0,0.2,0.5
      seed: range(5)
