_target_: hydra_plugins.reglab_sweeper.ReglabSweeper
params: {}  # option: values; the sweep is their Cartesian product
alone: {}   # option: values; tried one option at a time, without the others listed here
