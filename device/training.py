"""What is switched on for as long as a model trains."""

import ctypes
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from .memory import memory_cap
from .proof.arithmetic import TF32, allowing_tf32, layer_case

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's names.


def tensor_cores(device: torch.device) -> AbstractContextManager[None]:
    """Let float32 products on CUDA use the tensor cores (TF32)."""
    return allowing_tf32() if device.type == "cuda" and TF32.works(layer_case(device, torch.float32)) else nullcontext()


@contextmanager
def reusing_memory(device: torch.device) -> Iterator[None]:
    """Let glibc's allocator keep what a pass on the CPU has freed, for the next pass."""
    with ExitStack() as stack:
        if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
            # Else each pass's memory goes back to the system, and new pages take a fifth of a small model's time.
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(M_MMAP_THRESHOLD, 1 << 25)
            mallopt(M_TRIM_THRESHOLD, 1 << 30)
            stack.callback(mallopt, M_TRIM_THRESHOLD, 1 << 26)
        yield


@contextmanager
def training_on(device: torch.device, max_memory: float | None = None) -> Iterator[None]:
    """Set the device up for training, and restore it afterward."""
    with tensor_cores(device), memory_cap(device, max_memory), reusing_memory(device):
        yield


@contextmanager
def awake() -> Iterator[None]:
    """Keep a Mac from sleeping, though not with its lid shut."""
    with ExitStack() as stack:
        if sys.platform == "darwin":
            # With -w it also ends if this process is killed.
            keeper = stack.enter_context(subprocess.Popen(["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())]))
            stack.callback(keeper.terminate)
        yield
