"""The records of a run, and the SQLite file that stores them. It needs no torch."""
