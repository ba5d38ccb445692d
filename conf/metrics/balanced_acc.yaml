# Balanced accuracy: the mean recall of the classes present in a split.
balanced_acc:
  _target_: torchmetrics.classification.MulticlassRecall
  average: none
  validate_args: false
