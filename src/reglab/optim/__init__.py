"""Parameter groups, Muon, and the use of torch's learning-rate schedulers in a run."""
