# 70,000 greyscale 28×28 cursive Japanese characters in ten classes (Clanuwat et al., 2018).
_target_: reglab.data.torchvision_set.torchvision_set
dataset: KMNIST
root: null  # a directory with its files; null downloads them
