# The network gets images of this size. Evaluation resizes the whole image to it.
resized_crop:
  _target_: torchvision.transforms.v2.RandomResizedCrop
  size: 32
  scale: [0.35, 1]  # the range of the crop's area, as a fraction of the image's
