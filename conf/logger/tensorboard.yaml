tensorboard:
  _target_: reglab.training.tensorboard.TensorBoard
