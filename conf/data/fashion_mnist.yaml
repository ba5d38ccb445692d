# 70,000 greyscale 28×28 images of clothes in ten classes, with the official test set.
_target_: reglab.data.fashion_mnist.fashion_mnist
root: null  # a directory with the four .gz files; null finds or downloads them
adapt: false  # as in the tutorials
