# Lowers the learning rate when the monitored score stops improving.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
factor: 0.5    # multiplies the learning rate
patience: 2    # validations without an improvement that are tolerated
monitor: null  # the score to follow, such as val/loss; null is the option monitor
