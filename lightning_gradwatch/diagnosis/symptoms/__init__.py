"""Findings that are judged from rows and curves. They need no torch."""
