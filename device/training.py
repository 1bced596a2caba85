"""What is switched on for as long as a model trains."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """On CUDA, float32 products use the tensor cores (TF32). A Mac stays awake, though not with its lid shut."""
    with ExitStack() as stack:
        if device.type == "cuda":
            matmul = torch.backends.cuda.matmul
            stack.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)
            matmul.allow_tf32 = True
        if sys.platform == "darwin":
            # With -w it also ends if this process is killed.
            keeper = stack.enter_context(subprocess.Popen(["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())]))
            stack.callback(keeper.terminate)
        yield
