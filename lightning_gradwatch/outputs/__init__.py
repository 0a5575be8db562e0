"""Where a run's records go: the history, the loggers and the user."""
