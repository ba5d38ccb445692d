"""Searches on validation, each followed by a comparison on the test set."""
