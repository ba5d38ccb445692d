crop:
  _target_: reglab.regularizers.augmentation.Crop
  padding: 4  # maximum shift, in pixels
  p: 1        # probability that an image is shifted
