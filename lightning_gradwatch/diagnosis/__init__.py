"""Says why a run does not learn."""
