# Bayesian search: each trial is sampled near the best earlier trials.
method: tpe
trials: 30    # total number; raising it with the same out resumes the search
seeds: 5      # new seeds for testing the winner and the baseline; 0 leaves the test set unused
startup: 8    # trials that tpe samples at random, and that must finish before any is pruned
prune: true   # stop a trial that scores worse than the best few did at the same stage
warmup: 0.4   # fraction of its epochs that a trial runs before it can be pruned
points: 5     # number of values that grid and coordinate take from each LOW..HIGH
methods: []   # regularisers to search one at a time, such as [dropout,l2]; each takes them from the ranges
space: {}     # ranges, for experiment files: {lr: "1e-3..1:log", optimizer: [sgd, adam]}
