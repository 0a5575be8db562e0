"""Starts a program whose processes meet over loopback: on gloo, or on NCCL if the tests train on CUDA."""

import os
import socket

from tests.support.runs import place, python

TWO_RANKS = {"devices": 2} if place.type == "cpu" else {"num_nodes": 2}
"""For the Trainer of a program that has called `share_one_gpu`."""


def torchrun():
    """Python's arguments for two ranks on a free port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]


def run_on_loopback(folder, *arguments):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    env = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "NCCL_NET": "Socket"}
    result = python(*arguments, cwd=folder, env=env | {"DS_ACCELERATOR": os.environ.get("TEST_DEVICE", "cpu")})
    assert result.returncode == 0, result.stderr[-6000:]


def share_one_gpu():
    """NCCL refuses two ranks on one GPU of a host, so each rank passes for a host of its own."""
    if place.type == "cuda":
        rank = os.environ["RANK"]
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", GROUP_RANK=rank, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
