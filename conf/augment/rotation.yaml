rotation:
  _target_: reglab.regularizers.augmentation.Rotation
  degrees: 15  # maximum angle, in either direction
