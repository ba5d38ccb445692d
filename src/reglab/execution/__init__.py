"""Running planned jobs: one `JobRunner`, and the executors behind it."""
