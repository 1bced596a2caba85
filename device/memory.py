"""How much memory a device has, how much is in use, and a cap on it. A figure that is not known is None."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from .capabilities import capabilities

OUT_OF_MEMORY = (
    "out of memory",
    "Invalid buffer size",
    "can't allocate memory",
    "not enough memory",
    "OUT_OF_DEVICE_MEMORY",
)
MPS_CAP_VARIABLE = "PYTORCH_MPS_HIGH_WATERMARK_RATIO"
MPS_THRIFT_VARIABLE = "PYTORCH_MPS_LOW_WATERMARK_RATIO"
MPS_HEAP = 1 << 30  # Below its low watermark, torch takes this much for any request of 10 MB or more.
MPS_DEFAULT_CAP = 1.7  # torch's own, as a multiple of the size that Apple recommends.
CROWDED_SHARE = 0.8  # Of what the process may take. Past this, the allocator's cache is emptied.


def total_memory(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if device.type == "cpu":
        return int(psutil.virtual_memory().total)
    return int(torch.get_device_module(device).get_device_properties(device).total_memory)


def held_memory(device: torch.device) -> int | None:
    """Return the bytes that this process's tensors hold on a GPU, or that the whole process holds on a CPU."""
    if device.type == "cpu":
        return int(psutil.Process().memory_info().rss)
    return _statistic(device, "current_allocated_memory" if device.type == "mps" else "memory_allocated")


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still take, beside other programs. Ranks on one CPU share them."""
    if device.type == "cpu":
        available = int(psutil.virtual_memory().available)
        return min(available, _container_room() or available) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    held = held_memory(device) or 0
    cached = max(0, _reserved_memory(device) - held)
    if device.type == "mps":  # The GPU shares the main memory with every other program.
        return min(total_memory(device) - held, _room_on_a_mac() + cached)
    try:
        return int(torch.get_device_module(device).mem_get_info(device)[0]) + cached
    except RuntimeError:  # Intel's integrated GPUs do not say.
        return total_memory(device) - held


def usable_memory(device: torch.device, max_memory: float | None, held: int) -> float:
    """Return the bytes that this process may take beyond those `held`, where the user allows `max_memory` gigabytes.

    A Mac pages other programs out to make room. So there the user's word can raise the limit, up to all of its memory.
    """
    if not max_memory:
        return free_memory(device)
    swaps = capabilities(device).out_of_memory == "swaps"
    return min(1e9 * max_memory - held, int(psutil.virtual_memory().total) - held if swaps else free_memory(device))


def set_low_watermark() -> None:
    """Have torch's allocator on a Mac turn thrifty well below the cap. It reads this once, at its first use.

    Past its low watermark, it takes only what is asked for and collects its cache. Its own is above any cap that
    training sets, and it refuses to start if that is above a high watermark that the user has set.
    """
    thrifty_from = max(CROWDED_SHARE * _room_on_a_mac() - MPS_HEAP, 1 << 27)
    ratio = thrifty_from / psutil.virtual_memory().total  # Apple recommends less than all, so this errs low.
    with suppress(KeyError, ValueError):  # torch takes 0, or what is not a number, for no cap.
        ratio = min(ratio, CROWDED_SHARE * float(os.environ[MPS_CAP_VARIABLE]) or ratio)
    os.environ.setdefault(MPS_THRIFT_VARIABLE, f"{ratio:.4f}")


def peak_memory(device: torch.device) -> int | None:
    """Return the most that `held_memory` has been. MPS has no such counter, so there it is what the driver holds."""
    if device.type == "cpu":
        return process_peak_memory()
    return _statistic(device, "driver_allocated_memory" if device.type == "mps" else "max_memory_allocated")


def reset_peak_memory(device: torch.device) -> None:
    """Forget the peak of earlier runs in this process, on the systems that can."""
    with suppress(OSError, AttributeError, RuntimeError):
        if device.type != "cpu":
            torch.get_device_module(device).reset_peak_memory_stats(device)
        elif sys.platform == "linux":
            Path("/proc/self/clear_refs").write_text("5")


def process_peak_memory() -> int | None:
    """Return the most bytes of main memory that this process has held."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # There ru_maxrss starts from the parent's peak.
        return _linux_figure("/proc/self/status", "VmHWM:")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@contextmanager
def memory_cap(device: torch.device, max_memory: float | None = None) -> Iterator[None]:
    """Make a device that would swap or spill raise an error instead, which training answers with a smaller batch."""
    overflow = capabilities(device).out_of_memory
    if overflow not in ("swaps", "spills") or (overflow == "swaps" and MPS_CAP_VARIABLE in os.environ):
        yield
        return
    set_fraction = torch.get_device_module(device).set_per_process_memory_fraction
    held = held_memory(device) or 0
    allowed = held + max(free_memory(device), usable_memory(device, max_memory, held))
    most = MPS_DEFAULT_CAP if overflow == "swaps" else 1.0
    set_fraction(min(most, allowed / total_memory(device)))
    try:
        yield
    finally:
        set_fraction(most)


def trim_cache(device: torch.device) -> None:
    """Empty the allocator's cache when it nears the limit, on a device where cached memory makes the system swap."""
    if capabilities(device).out_of_memory != "swaps":
        return
    if _reserved_memory(device) > CROWDED_SHARE * _allowed_memory(device):
        torch.get_device_module(device).empty_cache()


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def is_out_of_memory(error: RuntimeError) -> bool:
    """Recognize the error by its words too, since MPS and the CPU raise a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in OUT_OF_MEMORY)


def _allowed_memory(device: torch.device) -> int:
    return (held_memory(device) or 0) + free_memory(device)


def _room_on_a_mac() -> int:
    """Return the bytes that are free, and those that macOS would free by compressing other programs to half."""
    memory = psutil.virtual_memory()
    return int(memory.available + max(0, memory.active - psutil.Process().memory_info().rss) // 2)


def _reserved_memory(device: torch.device) -> int:
    """Return the bytes that the allocator has taken from the system, in use or cached."""
    return _statistic(device, "driver_allocated_memory" if device.type == "mps" else "memory_reserved") or 0


def _statistic(device: torch.device, name: str) -> int | None:
    """Return a statistic of the current device, which `Runtime.choose` has set."""
    try:
        return int(getattr(torch.get_device_module(device), name)())
    except (AttributeError, RuntimeError):  # Some builds and drivers keep no statistics.
        return None


def _linux_figure(file: str, label: str, unit: int = 1024) -> int | None:
    words = Path(file).read_text().partition(label)[2].split() if Path(file).is_file() else []
    return int(words[0]) * unit if words else None


def _container_room() -> int | None:
    """Return what is left of a container's limit, at which it is killed although it sees the whole machine's."""
    limit = Path("/sys/fs/cgroup/memory.max")
    if not limit.is_file() or not limit.read_text().strip().isdecimal():
        return None
    return int(limit.read_text()) - (_linux_figure("/sys/fs/cgroup/memory.stat", "anon ", unit=1) or 0)
