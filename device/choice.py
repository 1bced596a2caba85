"""Which device to use."""

import logging
import os
from functools import cache

import torch

from ..base.errors import UserError
from .installation import cards_without_kernels, is_usable, unusable_gpus
from .memory import set_low_watermark

log = logging.getLogger(__name__)

PREFERENCE = ("cuda", "mps", "xpu", "cpu")  # ROCm presents itself as cuda.
HOST = torch.device("cpu")


def present_devices() -> list[str]:
    """Return the kinds of device that torch can compute on, best first."""
    _check_visible_devices()
    return [kind for kind in PREFERENCE if is_usable(kind)]


def choose_device(request: str = "auto") -> torch.device:
    """Return the device asked for, else the one in KINDLING_DEVICE, else the best present. Each rank gets its own."""
    source = "--device"
    if request == "auto":
        request, source = os.environ.get("KINDLING_DEVICE") or "auto", "KINDLING_DEVICE"
    if request == "cpu":
        return HOST
    present = present_devices()
    kind, _, index = (present[0] if request == "auto" else request).partition(":")
    if kind not in present:
        problems = unusable_gpus() if kind in PREFERENCE else []
        reason = "which torch cannot use here" if problems else "which this machine lacks"
        refusal = f"{source} asks for {request!r}, {reason}. Present: {', '.join(present)}."
        raise UserError("\n".join([refusal, *problems]))
    count, ranks_here = torch.get_device_module(kind).device_count(), int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    if index and not (index.isdecimal() and int(index) < count):
        raise UserError(
            f"{source} asks for {request!r}, but this machine has {count} {kind} device(s), counted from 0."
        )
    if kind == "cpu":
        if request == "auto":
            _warn_of_unusable_gpus()
        return HOST
    if ranks_here > (1 if index else count):
        remedy = f"Give {source} {kind}, with no number." if index else f"Give torchrun --nproc_per_node {count}."
        raise UserError(f"{ranks_here} ranks on this machine need a {kind} device each. {remedy}")
    if kind == "mps":
        set_low_watermark()
    unusable = cards_without_kernels() if kind == "cuda" else {}
    first_usable = min(set(range(count)) - set(unusable))
    chosen = int(index or os.environ.get("LOCAL_RANK") or first_usable)
    if chosen in unusable:
        raise UserError(f"cuda:{chosen}: {unusable[chosen]}")
    return torch.device(kind, chosen)


@cache
def _warn_of_unusable_gpus() -> None:
    """Warn once in a process, although a command chooses its device several times."""
    if problems := unusable_gpus():
        log.warning("\n".join([*problems, "Going on with the CPU. --device cpu does so without this warning."]))


def _check_visible_devices() -> None:
    """ROCm reads three variables. ROCR's is applied first; the other two count within it, and mean the same."""
    if not torch.version.hip:
        return
    rocr, hip, cuda = (os.environ.get(f"{name}_VISIBLE_DEVICES") for name in ("ROCR", "HIP", "CUDA"))
    if hip is not None and cuda is not None and hip != cuda:
        raise UserError(
            f"HIP_VISIBLE_DEVICES is {hip!r} and CUDA_VISIBLE_DEVICES is {cuda!r}, but on ROCm both choose the same "
            "cards. Unset one of them."
        )
    name, inner = ("HIP", hip) if hip is not None else ("CUDA", cuda or "")
    shown = len(rocr.split(",")) if rocr else 0
    if rocr is not None and any(card.strip().isdecimal() and int(card) >= shown for card in inner.split(",")):
        raise UserError(
            f"ROCR_VISIBLE_DEVICES={rocr} leaves {shown} card(s), numbered again from 0, so {name}_VISIBLE_DEVICES="
            f"{inner} names one that is not there. Unset one of them."
        )
