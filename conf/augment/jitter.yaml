# Any torchvision transform is configured like this one, and is sampled separately for each image.
jitter:
  _target_: torchvision.transforms.v2.ColorJitter
  brightness: 0.2
  contrast: 0.2
