# The area under the ROC curve: one-vs-rest for each class, then averaged.
auroc:
  _target_: torchmetrics.AUROC
  average: none
  validate_args: false
