"""What this machine can do at best: multiply matrices, and read memory."""

import time
from collections.abc import Callable

import torch

from ...device.runtime import Runtime
from ...device.training import tensor_cores

SECONDS = 0.4


def matmul_rate(runtime: Runtime) -> float:
    """FLOP/s, of large square products."""
    side = 8192 if runtime.is_accelerator else 1536
    matrix = torch.randn(side, side, device=runtime.device, dtype=runtime.dtype)
    product = torch.empty_like(matrix)
    with tensor_cores(runtime.device):
        return 2 * side**3 * _calls_per_second(lambda: torch.mm(matrix, matrix, out=product), runtime)


def bandwidth(runtime: Runtime) -> float:
    """Bytes a second, over more than any cache holds: by a sum or by a product with a vector, whichever is faster."""
    block = torch.ones(1 << 17, 1 << 10, device=runtime.device)
    return block.nbytes * max(_calls_per_second(work, runtime) for work in (block.sum, lambda: block @ block[0]))


def _calls_per_second(work: Callable[[], object], runtime: Runtime) -> float:
    work()
    runtime.synchronize()
    calls, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < SECONDS or not calls:
        for _ in range(8 if runtime.is_accelerator else 1):
            work()
            calls += 1
        runtime.synchronize()
    return calls / seconds
