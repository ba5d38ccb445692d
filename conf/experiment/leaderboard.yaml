# @package _global_
# Every regulariser that applies to the data, one at a time and at four strengths
# It trains on 1,000 samples, or on all of a table.
defaults:
  - override /optimizer: adamw
  - override /scheduler: cosine
  - override /augment: [crop, rotation, hflip, vflip]
  - _self_

data:
  train_size: ${on_a_table:null,1000}
  val_size: ${on_a_table:null,2000}
augment: {crop: {padding: 0}, rotation: {degrees: 0}, hflip: {p: 0}, vflip: {p: 0}}
dropout: 0
weight_decay: 0
ema: 0
patience: null
lr: ${on_a_table:auto,3e-3}
batch_size: ${on_a_table:256,100}
epochs: ${on_a_table:auto,100}
val_every: ${on_a_table:auto,5}
select: last

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(10)
    alone: ${values_to_try:}  # each spec's sweep_values; --help lists them
