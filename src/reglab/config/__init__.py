"""Composing a config with Hydra, and validating it against a schema before torch is imported."""
