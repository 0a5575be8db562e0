"""`grad_norms` over the 124M gradients of GPT-2, in units of one `sum()` over the same tensors."""

import argparse
import math
import statistics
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
    print(f"{dtype}, {count / 1e6:.0f}M values: {median:.2f} sums (quartiles {first:.2f}-{third:.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    torch.set_num_threads(1)
    for precision in (torch.float32, torch.bfloat16):
        compare(precision, parser.parse_args().device)
