# The area under the precision-recall curve. With two classes, the second is the positive one.
average_precision:
  _target_: torchmetrics.AveragePrecision
  average: none
  validate_args: false
