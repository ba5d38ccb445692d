# Lightning's CSV format, in csv/ in the run directory. history.csv is always written.
csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  name: csv
  version: ""
