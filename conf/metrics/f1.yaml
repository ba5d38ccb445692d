# Macro F1: the mean over all classes, also when there are only two.
f1:
  _target_: torchmetrics.F1Score
  average: macro
  validate_args: false
