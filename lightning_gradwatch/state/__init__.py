"""Saving and restoring: a ``Snapshot``, and the parts that it can be made of."""
