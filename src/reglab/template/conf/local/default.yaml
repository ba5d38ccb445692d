# @package _global_
# Defaults for this machine only; git ignores this directory. Keep the line above.
# accelerator: cpu
# jobs: 2
