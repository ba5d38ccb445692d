# The multilayer perceptron, configured by hidden, activation, init, batch_norm and dropout.
_target_: reglab.networks.mlp.MLP
