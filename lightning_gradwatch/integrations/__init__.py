"""Connects the core to Lightning, plain loops and loggers."""
