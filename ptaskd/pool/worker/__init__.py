"""A worker: the process that claims tasks and runs them, one at a time."""
