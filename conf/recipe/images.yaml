# @package _global_
# Options shared by the image experiments. They also accept data=fashion_mnist and data=image_folder.
defaults:
  - override /data: animal_faces

data: {train_size: 100, val_size: 100, normalize: symmetric}
hidden: [128, 32]
dropout: 0
batch_size: 128
momentum: 0.99
penalize_bias: true
select: last
