"""Tables: from a user's file to a matrix with one column per feature.

`source.table` runs these stages in order:

1. Load the cells: `files`, with `delimited`, `spreadsheets`, `frames` and `header`.
2. Infer the schema: `targets` and `schema_builder`, with `inference`, `notation` and
   `holdout_columns`.
3. Apply the schema: `reader`, with `cells`. Prediction repeats only stages 1 and 3.

The message of a `Refusal` raised in this package starts with a verb ("has no rows of data"),
because `source.wrap_file_errors` prefixes it with the file's path.
"""
