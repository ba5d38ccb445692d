# @package _global_
# Your own table, with defaults that suit tabular data. Each of them is an ordinary option.
defaults:
  - override /optimizer: adamw
  - override /scheduler: warmup_linear

data:
  _target_: reglab.data.tables.source.table
  root: null         # a CSV, TSV, Excel or Parquet file
  target: null       # the column to predict, by name or position (-1 is the last), or a list of them
  drop: null         # columns to exclude
  columns: null      # types that override the inferred ones, such as {zip:category,dose:number}
  categorical: null  # a list of columns with the type category
  numeric: null      # a list of columns with the type number
  missing: null      # additional missing-value markers, such as [ND,-999]
  test: null         # a second file that holds the test set
  sheet: null        # the sheet to read, in a workbook with several tables
  encoding: null     # the text encoding, if it is not UTF-8, UTF-16 or Windows-1252
  header: null       # true or false, if the header row is not detected correctly
  decimal: null      # point or comma, if values such as 1,234 are ambiguous
  day_first: null    # true or false, if dates such as 01/02/2024 are ambiguous
  last_year: null    # the latest year that a two-digit year can denote, if that is ambiguous
  normalize: robust

hidden: [128, 128]
activation: silu
embedding: piecewise_linear
embedding_size: 8
category_embedding: 16
beta2: 0.95
weight_decay: 0.05
ema: ${unless:${swa},${unless:${snapshot_ensemble},auto}}
patience: auto
val_every: auto
