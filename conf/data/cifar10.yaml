# 60,000 colour 32×32 photographs in ten classes (Krizhevsky, 2009).
_target_: reglab.data.torchvision_set.torchvision_set
dataset: CIFAR10
root: null  # a directory with its files; null downloads them
normalize: true
