"""Files that only their owner can read."""

import os


def for_the_owner(path: str, flags: int) -> int:
    """An ``opener`` for ``open``, which creates the file with no rights for the group or for others."""
    return os.open(path, flags, 0o600)
