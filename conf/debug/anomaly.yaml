# @package _global_
# Fail at the first NaN in a gradient, and show the operation that produced it. It is slow.
trainer: {detect_anomaly: true}
