# 1,797 greyscale 8×8 handwritten digits (Alpaydin and Kaynak), installed with scikit-learn.
_target_: reglab.data.sklearn_sets.load_digits
