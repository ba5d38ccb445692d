# @package _global_
# The winner of a search: lr=0.0925 l2=0.0122
# Found by: reglab tune data=toy 'hidden=[4]' epochs=4 scheduler=cosine logger=none lr=0.001..0.1:log l2=0,0.01..1:log tune.trials=4 tune.seeds=2 tune.startup=2 jobs=1 accelerator=cpu out=search
defaults:
- override /data: toy
- override /model: mlp
- override /optimizer: sgd
- override /scheduler: cosine
- override /augment: none
- override /penalty: none
- override /logger: none
hidden:
- 4
l2: 0.0122
lr: 0.0925
epochs: 4
accelerator: cpu
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(1,3)
