# A small convolutional network, with an MLP head that hidden and dropout configure.
_target_: reglab.networks.cnn.CNN
channels: [16, 32]  # output channels of each block; a block halves the image's sides
