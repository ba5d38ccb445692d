noise:
  _target_: reglab.regularizers.augmentation.Noise
  std: 0.1  # standard deviation, after normalisation
