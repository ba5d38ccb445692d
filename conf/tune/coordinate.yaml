# Coordinate search: one option at a time, until a whole round brings no improvement.
defaults: [tpe, _self_]

method: coordinate
trials: 100  # maximum
