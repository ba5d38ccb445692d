# Weights & Biases. Additional keys are passed to wandb.init.
wandb:
  _target_: reglab.training.loggers.Wandb
  project: reglab
  mode: offline  # online uploads as it runs; `wandb sync` does so afterwards
