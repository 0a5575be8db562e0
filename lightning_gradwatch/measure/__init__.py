"""One measured step: its tables, their merging over ranks, and the probes that turn them into statistics."""
