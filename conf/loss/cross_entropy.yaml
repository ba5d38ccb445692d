_target_: reglab.tasks.Classification.loss
