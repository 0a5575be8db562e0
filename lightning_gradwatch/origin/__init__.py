"""Runs a step again, to find the operator, the line and the samples behind a non-finite value."""
