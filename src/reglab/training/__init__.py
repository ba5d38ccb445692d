"""The parts that `run.py` assembles: builders, callbacks, loggers and checkpoints."""
