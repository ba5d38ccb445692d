"""Reports on stored runs: verdict, tables, figures and HTML page. It imports no torch or Hydra."""
