# @package _global_
# Profile one epoch, and write fit-profile.txt to the run directory.
epochs: 1
trainer:
  profiler:
    _target_: lightning.pytorch.profilers.SimpleProfiler
    filename: profile
