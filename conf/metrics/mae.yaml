# Mean absolute error.
mae:
  _target_: torchmetrics.MeanAbsoluteError
