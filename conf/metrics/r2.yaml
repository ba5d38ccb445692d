# The fraction of variance explained: torchmetrics' R2Score, at any scale of the targets.
r2:
  _target_: reglab.metrics.R2
