"""The files that runs write: their names, formats and migrations. Nothing here imports torch."""
