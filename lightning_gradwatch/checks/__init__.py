"""Looks at a run's set-up in its first steps, one file for each. They make notes, which the rules word."""
