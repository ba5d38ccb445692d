"""Load and apply trained models. A run directory is untrusted: it is read as data, never run."""
