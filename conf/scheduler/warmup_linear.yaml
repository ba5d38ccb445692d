_target_: reglab.schedules.warmup_linear
warmup: 0.1  # fraction of the steps over which the learning rate rises
