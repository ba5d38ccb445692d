# Regression on 442 patients (Efron, Hastie, Johnstone and Tibshirani), installed with scikit-learn.
_target_: reglab.data.sklearn_sets.load_diabetes
normalize: true
