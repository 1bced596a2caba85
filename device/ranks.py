"""Several processes that train one model, as `torchrun` starts them. A process alone is the case of one rank."""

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

from .errors import UserError

T = TypeVar("T")

BACKENDS = {"cuda": "nccl", "xpu": "xccl", "cpu": "gloo"}  # ROCm's library answers to nccl.
BUCKET_BYTES = 1 << 26
PATIENCE = timedelta(hours=12)  # The others wait while the first rank tokenises. A rank that dies is noticed at once.


class RankLost(UserError):
    def __init__(self) -> None:
        super().__init__(
            "Another rank has stopped, so this one does too; its own message says why. "
            "The last checkpoint, if any, is intact: continue with --from_resume 1."
        )


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1
    group: Any = None  # For tensors on the device. Small values go over gloo, and need no wait for the device.

    @property
    def leads(self) -> bool:
        """One rank makes the choices, writes the files and speaks."""
        return self.index == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            with _lost_contact():
                dist.all_gather_object(values, value)
        return values

    def announce(self, value: T) -> T:
        """The first rank's value, on every rank."""
        return self.gather(value)[0]

    def sum_gradients(self, weights: Iterable[Tensor]) -> None:
        """Once for each update, whatever number of passes each rank has made, even none."""
        if self.count == 1:
            return
        buckets: list[list[Tensor]] = [[]]
        for weight in weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            if sum(gradient.nbytes for gradient in buckets[-1]) > BUCKET_BYTES:
                buckets.append([])
            buckets[-1].append(weight.grad)
        for bucket in buckets:
            flat = torch.cat([gradient.flatten() for gradient in bucket])
            with _lost_contact():
                dist.all_reduce(flat, group=self.group)
            for gradient, total in zip(bucket, flat.split([gradient.numel() for gradient in bucket]), strict=True):
                gradient.copy_(total.view_as(gradient))


ALONE = Ranks()


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE") or 1) == 1:
        yield ALONE
        return
    if device.type not in BACKENDS:
        raise UserError(f"Several ranks cannot train on {device.type}. Run without torchrun, or give --device cpu.")
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    # This module's default arguments keep whatever group exists when it is first imported, so that comes first.
    # A group that is kept never ends its threads, and one that frees a tensor while Python exits aborts the process.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("gloo", timeout=PATIENCE)
    yield Ranks(dist.get_rank(), dist.get_world_size(), dist.new_group(backend=BACKENDS[device.type]))
    # Not after an error: nccl would wait here for the other ranks, which are waiting for this one to speak or die.
    dist.destroy_process_group()


@contextmanager
def _lost_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo has no exception of its own.
        if "by peer" in str(error) or "Broken pipe" in str(error):
            raise RankLost from error
        raise
