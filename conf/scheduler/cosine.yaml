_target_: reglab.schedules.cosine
