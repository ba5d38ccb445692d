# Expected calibration error: the gap between the top class's probability and its accuracy.
ece:
  _target_: torchmetrics.classification.MulticlassCalibrationError
  n_bins: 15
  validate_args: false
