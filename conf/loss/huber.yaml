_target_: torch.nn.functional.huber_loss
delta: 1.0  # the quadratic-to-linear threshold; in standard deviations, for standardised targets
