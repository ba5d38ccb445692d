# @package _global_
# The winner of a search: penalty.quartic.strength=0.00184
# Found by: reglab tune data=toy 'hidden=[4]' epochs=4 logger=none penalty=quartic penalty.quartic.strength=0.001..0.1:log tune.trials=3 tune.seeds=2 out=search
defaults:
- override /data: toy
- override /model: mlp
- override /optimizer: sgd
- override /scheduler: constant
- override /augment: none
- override /penalty:
  - quartic
- override /logger: none
hidden:
- 4
epochs: 4
penalty:
  quartic:
    strength: 0.00184
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(1,3)
