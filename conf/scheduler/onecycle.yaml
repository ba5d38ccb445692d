# The learning rate rises to lr, and then falls. It is updated at every step.
_target_: torch.optim.lr_scheduler.OneCycleLR
pct_start: 0.3         # fraction of the steps over which the learning rate rises
div_factor: 25.0       # the initial learning rate is lr / div_factor
cycle_momentum: false  # true replaces the option momentum by a cycle between 0.95 and 0.85
