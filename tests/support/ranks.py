"""Starts a program whose processes meet on gloo over loopback."""

import socket

from tests.support.runs import python


def torchrun():
    """Python's arguments for two ranks on a free port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]


def run_on_loopback(folder, *arguments):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    result = python(*arguments, cwd=folder, env={"GLOO_SOCKET_IFNAME": loopback, "DS_ACCELERATOR": "cpu"})
    assert result.returncode == 0, result.stderr[-6000:]
