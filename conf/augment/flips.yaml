# The tutorial's augmentation: both flips, each with probability 0.1.
defaults:
  - hflip
  - vflip
  - _self_

hflip: {p: 0.1}
vflip: {p: 0.1}
