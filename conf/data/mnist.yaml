# 70,000 greyscale 28×28 handwritten digits (LeCun, Cortes and Burges).
_target_: reglab.data.torchvision_set.torchvision_set
dataset: MNIST
root: null  # a directory with its files; null downloads them
