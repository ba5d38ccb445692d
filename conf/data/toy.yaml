# Regression on a few noisy points of the line y = 2x, scored against the line itself.
_target_: reglab.data.toy.toy
noise: 2.0      # standard deviation of the noise on the training points
train_size: 10
adapt: false  # as in the tutorials
