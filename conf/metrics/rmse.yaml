# Root mean squared error. With several outputs, it is the mean of the per-output values.
rmse:
  _target_: torchmetrics.MeanSquaredError
  squared: false
