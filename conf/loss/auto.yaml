# The task's default: cross-entropy for classes, and squared error otherwise.
{}
