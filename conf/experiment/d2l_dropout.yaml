# @package _global_
# The default recipe, with and without dropout
# The book's other variant is dropout_layer=torch init=normal.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dropout: 0,[0.2,0.5]
      seed: range(5)
