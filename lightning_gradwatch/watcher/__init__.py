"""The order of things in a step. The work is done in the folders that this one imports."""
