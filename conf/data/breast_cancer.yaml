# 569 tumours, malignant or benign (Wolberg, Street and Mangasarian), installed with scikit-learn.
_target_: reglab.data.sklearn_sets.load_breast_cancer
normalize: true
