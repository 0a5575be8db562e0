"""The one way to save and restore: a ``Snapshot``, and the parts that it can be made of."""
