"""A history as a terminal table or an offline page."""
