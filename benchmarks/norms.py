"""`grad_norms` over the 124M gradients of GPT-2, in units of one `sum()` over the same tensors."""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from torch import nn

from lightning_gradwatch import grad_norms


def gpt2_shaped(dtype, device):
    def block():
        linears = (nn.Linear(*shape) for shape in ((768, 2304), (768, 768), (768, 3072), (3072, 768)))
        return nn.Sequential(nn.LayerNorm(768), nn.LayerNorm(768), *linears)

    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(50257, 768), nn.Embedding(1024, 768), *(block() for _ in range(12)))
    model.to(dtype).to_empty(device=device)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return model


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def compare(dtype, device):
    model = gpt2_shaped(dtype, device)
    gradients = [parameter.grad for parameter in model.parameters()]
    count = sum(gradient.numel() for gradient in gradients)
    assert math.isclose(math.hypot(*(norms.l2 for norms in grad_norms(model).values())), count**0.5, rel_tol=1e-2)
    ratios = [
        seconds(lambda: grad_norms(model)) / seconds(lambda: torch.stack([g.sum() for g in gradients]).tolist())
        for _ in range(15)
    ]
    first, median, third = statistics.quantiles(ratios)
    setting = f"{dtype}, {torch.get_num_threads()} threads, {count / 1e6:.0f}M values"
    print(f"{setting}: {median:.2f} sums (quartiles {first:.2f}-{third:.2f})")


FIRST_USE = """
import resource, time, torch
from lightning_gradwatch.measure.kernels.choice import kernel_for
start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert kernel_for(torch.device("cpu"))
grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
print(f"{time.perf_counter() - start:.1f} s, {grown / 1e3:.0f} MB")
"""


def first_use():
    """Importing numba, compiling or loading the kernel, and checking it."""
    with tempfile.TemporaryDirectory() as cache:
        for when in ("on a machine", "in a later process"):
            print(f"First use {when}: ", end="", flush=True)
            subprocess.run([sys.executable, "-c", FIRST_USE], env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    first_use()
    for threads in dict.fromkeys([1, torch.get_num_threads()]):
        torch.set_num_threads(threads)
        for precision in (torch.float32, torch.bfloat16):
            compare(precision, parser.parse_args().device)
