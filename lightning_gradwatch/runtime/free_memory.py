"""How much host memory this process can still take."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lightning_gradwatch.history.errors import tolerated

# For cgroups 2 and 1: the mount, the file of the limit, and the kinds of use that the system cannot take back.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def free_host_memory(root: Path = Path("/")) -> float:
    """In bytes, within the limit of a container or a cluster job. It is infinite where the system does not say."""
    bounds = [math.inf]
    with suppress(AttributeError):  # Windows
        bounds.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with tolerated(OSError, KeyError):
        bounds.append(1024 * _numbers(root / "proc/meminfo")["MemAvailable:"])
    with tolerated(OSError):
        bounds += _room_in_cgroups(root)
    return min(bounds)


def _room_in_cgroups(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in _CGROUPS.keys() & controllers.split(","):
            mount, limit, uses = _CGROUPS[controller]
            own = Path(path.lstrip("/"))
            for folder in (root / mount / group for group in (own, *own.parents)):
                with tolerated(OSError, ValueError):  # a group that is not mounted here, or whose limit is "max"
                    used = _numbers(folder / "memory.stat")
                    yield int((folder / limit).read_text()) - sum(used.get(kind, 0) for kind in uses)


def _numbers(file: Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, file.read_text().splitlines())}
