"""Data sources, splitting and preprocessing.

A source function returns NumPy arrays (`source.py`) or torch data sets (`datasets.py`).
`loading.py` calls and validates it, `splits.py` splits the result, and `batches.py` batches it.
Inputs that are random or exceed the memory are a `LazyArray` (`lazy.py`) throughout.
"""
