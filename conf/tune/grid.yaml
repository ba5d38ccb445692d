# Grid search: every combination, with no pruning.
defaults: [tpe, _self_]

method: grid
trials: null  # the whole grid; a number samples a random subset
prune: false
