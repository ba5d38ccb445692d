"""Fast paths. Each implements a standard interface, and is optional."""
