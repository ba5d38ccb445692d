_target_: reglab.schedules.constant
