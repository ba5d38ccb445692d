_target_: reglab.tasks.MultiLabel.loss
