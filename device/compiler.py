"""Whether `torch.compile` can run on a device."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import torch


def compile_obstacle(device: torch.device) -> str | None:
    """Return why `torch.compile` cannot run on the device, or None if nothing is known to be missing."""
    if device.type == "mps":  # Its compiler writes Metal, which needs no other program.
        return None
    if device.type != "cpu" and importlib.util.find_spec("triton") is None:
        return "Triton is missing"
    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_properties(device).major < 7:
        return "Triton needs a newer card"
    if shutil.which(cpp_compiler()) is None:
        return f"the C++ compiler {cpp_compiler()} is missing"
    if not any(Path(folder, "Python.h").is_file() for folder in _include_folders()):
        return "Python's C headers are missing (on Debian, python3-dev)"
    return None


def cpp_compiler() -> str:
    """Return the program that torch would compile C++ with."""
    return os.environ.get("CXX") or {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")


def _include_folders() -> list[str]:
    return [sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")]
