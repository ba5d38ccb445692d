"""`reglab tune`: hyperparameter search on validation, with a final test on fresh seeds."""
