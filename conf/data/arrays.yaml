# Your own arrays. The task is inferred from y, unless data.task is set.
_target_: reglab.data.arrays.arrays
root: null       # an .npz file with x and y, and optionally x_val, y_val, x_test, y_test
normalize: true  # features may have any scale
