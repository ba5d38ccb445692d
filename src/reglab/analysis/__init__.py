"""Statistics of stored runs: records, intervals, baselines and selection. It imports no torch."""
