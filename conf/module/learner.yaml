# The LightningModule. For a custom training step, name a subclass of it.
_target_: reglab.learner.Learner
