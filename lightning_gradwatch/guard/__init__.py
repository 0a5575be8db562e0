"""Decides whether a step is bad, undoes it, and words the incident."""
