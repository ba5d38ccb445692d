vflip:
  _target_: reglab.regularizers.augmentation.Flip
  vertical: true
  p: 0.5
