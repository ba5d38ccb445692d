"""Imported by the fork server, so that every worker starts with torch and reglab loaded."""

import atexit
import gc
import importlib
import os
import signal

signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process handles Ctrl-C
gc.disable()  # imports allocate many objects but leave no garbage

for module in ("execution.worker", "training.preflight", "execution.stacking.runner"):
    importlib.import_module(f"reglab.{module}")

gc.freeze()
gc.enable()
atexit.register(os._exit, 0)  # there is nothing to save, and unloading torch takes a second
