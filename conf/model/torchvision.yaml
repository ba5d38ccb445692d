# @package _global_
# A pretrained classifier of torchvision, with defaults that suit fine-tuning.
defaults:
  - override /optimizer: adamw
  - override /scheduler: warmup_linear

model:
  _target_: reglab.networks.libraries.TorchvisionModel
  model_name: resnet18
  weights: DEFAULT  # or a name such as IMAGENET1K_V1; null starts from random weights
  input_size: null  # the side length that the model resizes to, or [height, width]; null is that of the weights
  normalize: true   # normalise pixels as the weights expect; false if the data set has done so

batch_size: 32
