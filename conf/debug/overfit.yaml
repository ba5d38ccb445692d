# @package _global_
# Overfit 16 samples: a working network reduces train/loss to nearly 0.
data: {train_size: 16}
dropout: 0
epochs: 300
val_every: 30
patience: null
select: last
