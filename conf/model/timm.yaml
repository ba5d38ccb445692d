# @package _global_
# A pretrained model of timm, with defaults that suit fine-tuning. It needs the extra reglab[timm].
defaults:
  - override /optimizer: adamw
  - override /scheduler: warmup_linear

model:
  _target_: reglab.networks.libraries.TimmModel
  model_name: resnet18.a1_in1k
  pretrained: true  # false starts from random weights
  input_size: null  # the side length that the model resizes to, or [height, width]; null is that of the weights
  normalize: true   # normalise pixels as the weights expect; false if the data set has done so

batch_size: 32
