# Random search: each trial is sampled independently.
defaults: [tpe, _self_]

method: random
