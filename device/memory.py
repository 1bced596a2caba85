"""How much memory a device has, and how much is in use. A figure that the device does not give is None."""

import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch

USABLE_SHARE = 0.75  # Of main memory, where the system does not say what is free.
OUT_OF_MEMORY = (
    "out of memory",
    "Invalid buffer size",
    "can't allocate memory",
    "not enough memory",
    "OUT_OF_DEVICE_MEMORY",
)


def total_memory(device: torch.device) -> int | None:
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if device.type != "cpu":
        return int(torch.get_device_module(device).get_device_properties(device).total_memory)
    return None if sys.platform == "win32" else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def held_memory(device: torch.device) -> int | None:
    """By this process's tensors on a GPU; by all of this process on a CPU."""
    if device.type == "cpu":
        return _linux_figure("/proc/self/status", "VmRSS:") or process_peak_memory()
    return _statistic(device, "current_allocated_memory" if device.type == "mps" else "memory_allocated")


def free_memory(device: torch.device) -> int | None:
    """What this process can still take. Ranks on one CPU share it."""
    total = total_memory(device)
    if device.type == "cpu":
        free = _linux_figure("/proc/meminfo", "MemAvailable:") or (total and int(USABLE_SHARE * total))
        return free and min(free, _container_room() or free) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    held, reserved = held_memory(device) or 0, _statistic(device, "memory_reserved") or 0
    try:
        return int(torch.get_device_module(device).mem_get_info(device)[0]) + reserved - held
    except (AttributeError, RuntimeError):  # MPS, and Intel's integrated GPUs.
        return total and total - held


def peak_memory(device: torch.device) -> int | None:
    """The most that `held_memory` has been. MPS has no such counter, but its driver keeps what it took."""
    if device.type == "cpu":
        return process_peak_memory()
    return _statistic(device, "driver_allocated_memory" if device.type == "mps" else "max_memory_allocated")


def forget_peak_memory(device: torch.device) -> None:
    """So that a run is not given the peak of one before it in this process. Not every system can."""
    with suppress(OSError, AttributeError, RuntimeError):
        if device.type != "cpu":
            torch.get_device_module(device).reset_peak_memory_stats(device)
        elif sys.platform == "linux":
            Path("/proc/self/clear_refs").write_text("5")


def process_peak_memory() -> int | None:
    """The most bytes of main memory that this process has held."""
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":  # There ru_maxrss starts from the parent's peak.
        return _linux_figure("/proc/self/status", "VmHWM:")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def is_out_of_memory(error: RuntimeError) -> bool:
    """MPS and the CPU raise a plain RuntimeError, known only by its words."""
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in OUT_OF_MEMORY)


def _statistic(device: torch.device, name: str) -> int | None:
    """Of the current device, which `Runtime.choose` has set."""
    try:
        return int(getattr(torch.get_device_module(device), name)())
    except (AttributeError, RuntimeError):  # Some builds and drivers keep no statistics.
        return None


def _linux_figure(file: str, label: str, unit: int = 1024) -> int | None:
    words = Path(file).read_text().partition(label)[2].split() if Path(file).is_file() else []
    return int(words[0]) * unit if words else None


def _container_room() -> int | None:
    """A container sees the whole machine's memory, but is killed at its own limit."""
    limit = Path("/sys/fs/cgroup/memory.max")
    if not limit.is_file() or not limit.read_text().strip().isdecimal():
        return None
    return int(limit.read_text()) - (_linux_figure("/sys/fs/cgroup/memory.stat", "anon ", unit=1) or 0)
