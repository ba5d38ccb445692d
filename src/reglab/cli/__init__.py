"""One module per command. Each defers its slow imports until its arguments are validated."""
