"""Findings about the set-up. Each file has one's look at the live run, and its words."""
