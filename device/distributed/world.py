"""The processes that train one model together, as `torchrun` starts them. A single process is a world of one rank."""

import importlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ...base.errors import UserError

T = TypeVar("T")

BACKENDS = {"cuda": "nccl", "xpu": "xccl", "cpu": "gloo"}  # ROCm's library is also called nccl in torch.
BUCKET_BYTES = 1 << 26
TIMEOUT = timedelta(hours=12)  # The others wait while the main rank tokenizes. A rank that dies is noticed at once.


class RankLost(UserError):
    def __init__(self) -> None:
        super().__init__(
            "Another rank has stopped, so this one does too; its own message says why. "
            "The last checkpoint, if any, is intact: continue with --from_resume 1."
        )


@dataclass(frozen=True)
class World:
    """This process's rank and the world size. Every rank must call the collective methods together."""

    rank: int = 0
    size: int = 1
    group: Any = None  # For tensors on the device. Python objects go over gloo, which does not wait for the device.

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that makes the choices, writes the files and prints."""
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            with _detect_lost_rank():
                dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        """Return the main rank's value."""
        return self.all_gather(value)[0]

    def sum_gradients(self, weights: Iterable[Tensor]) -> None:
        """All-reduce the gradients. This happens once per update, however many micro-batches each rank has run."""
        if self.size == 1:
            return
        buckets: list[list[Tensor]] = [[]]
        for weight in weights:
            if weight.grad is None:  # This rank had no data in this update.
                weight.grad = torch.zeros_like(weight)
            if sum(gradient.nbytes for gradient in buckets[-1]) > BUCKET_BYTES:
                buckets.append([])
            buckets[-1].append(weight.grad)
        for bucket in buckets:
            flat = torch.cat([gradient.flatten() for gradient in bucket])
            with _detect_lost_rank():
                dist.all_reduce(flat, group=self.group)
            for gradient, total in zip(bucket, flat.split([gradient.numel() for gradient in bucket]), strict=True):
                gradient.copy_(total.view_as(gradient))


SINGLE_PROCESS = World()


@contextmanager
def process_group(device: torch.device) -> Iterator[World]:
    """Join the other ranks if `torchrun` started this process."""
    if int(os.environ.get("WORLD_SIZE") or 1) == 1:
        yield SINGLE_PROCESS
        return
    if device.type not in BACKENDS:
        raise UserError(f"Several ranks cannot train on {device.type}. Run without torchrun, or give --device cpu.")
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    # This module's default arguments keep whatever group exists when it is first imported, so that comes first.
    # A group that is kept never ends its threads, and one that frees a tensor while Python exits aborts the process.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("gloo", timeout=TIMEOUT)
    yield World(dist.get_rank(), dist.get_world_size(), dist.new_group(backend=BACKENDS[device.type]))
    # This is skipped after an error, because nccl would wait here for ranks that are waiting for this one.
    dist.destroy_process_group()


@contextmanager
def _detect_lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo has no exception class of its own.
        if "by peer" in str(error) or "Broken pipe" in str(error):
            raise RankLost from error
        raise
