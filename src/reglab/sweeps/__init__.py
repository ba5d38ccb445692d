"""Sweeps: planning many runs in one output directory, and running them in parallel."""
