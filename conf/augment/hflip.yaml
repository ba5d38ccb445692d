hflip:
  _target_: reglab.regularizers.augmentation.Flip
  p: 0.5
