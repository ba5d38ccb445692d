"""Penalties, constraints, augmentations and weight averaging."""
