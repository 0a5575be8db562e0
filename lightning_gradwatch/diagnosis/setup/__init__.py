"""Findings about the set-up. Each has a file, with its check of the live run and its words."""
