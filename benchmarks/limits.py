"""Measure this machine's peak matmul throughput and memory bandwidth."""

import time
from collections.abc import Callable

import torch

from ..device.runtime import Runtime
from ..device.training import tensor_cores

MIN_SECONDS = 0.4


def matmul_flops(runtime: Runtime) -> float:
    """Return the FLOP/s of multiplying large square matrices."""
    side = 8192 if runtime.is_accelerator else 1536
    matrix = torch.randn(side, side, device=runtime.device, dtype=runtime.dtype)
    product = torch.empty_like(matrix)
    with tensor_cores(runtime.device):
        return 2 * side**3 * _calls_per_second(lambda: torch.mm(matrix, matrix, out=product), runtime)


def memory_bandwidth(runtime: Runtime) -> float:
    """Return the bytes/s of reading a tensor too large for any cache, by a sum or a matvec, whichever is faster."""
    block = torch.ones(1 << 17, 1 << 10, device=runtime.device)
    return block.nbytes * max(_calls_per_second(work, runtime) for work in (block.sum, lambda: block @ block[0]))


def _calls_per_second(work: Callable[[], object], runtime: Runtime) -> float:
    work()  # The first call is a warmup.
    runtime.synchronize()
    calls = 0
    seconds = 0.0
    start = time.perf_counter()
    while seconds < MIN_SECONDS:
        for _ in range(8 if runtime.is_accelerator else 1):
            work()
            calls += 1
        runtime.synchronize()
        seconds = time.perf_counter() - start
    return calls / seconds
