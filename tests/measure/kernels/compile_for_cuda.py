"""Takes the CUDA back end through Triton's own launch path as far as the compiled kernel, which needs no GPU.

For each kernel it prints whether all three dtypes are loaded 128 bits at a time, and whether subnormals are flushed.
"""

import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from lightning_gradwatch.measure.kernels import accumulate, choice, cuda, cuda_program
from lightning_gradwatch.measure.kernels.table import Depth, Table

CPU = torch.device("cpu")
choice._chosen[CPU] = cuda


def compile_only(run, *args, **kwargs):
    assembly = run(*args, **kwargs | {"warmup": True}).asm["ptx"]
    print(assembly.count("ld.global.v4.b32") >= 3, "f32.ftz" in assembly or "ftz.f64.f32" in assembly)


triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
    )
)
for kernel in (cuda_program.add_one, cuda_program.add_many):
    kernel.run = partial(compile_only, kernel.run)
for depth in Depth:
    for count in (1, 2):
        accumulate([torch.ones(1)] * count, [0] * count, Table(1, depth, CPU))
