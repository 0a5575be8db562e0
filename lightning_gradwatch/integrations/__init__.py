"""Connects the Watcher to a Trainer or a plain loop, and to the history and the loggers."""
