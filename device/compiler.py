"""Whether `torch.compile` can run here, and whether it will pay for itself."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from .errors import UserError
from .runtime import Runtime

# Compiling takes up to a minute with a cold cache. It gains about a tenth on a CPU, and much more on a GPU.
SHORTEST_RUN_SECONDS = {"cuda": 120, "cpu": 900}


def choose_compile(request: bool | None, runtime: Runtime, run_seconds: float) -> tuple[bool, str]:
    """The decision and the reason for it. `request` is None for automatic."""
    if request is False:
        return False, "as asked"
    obstacle = _obstacle(runtime.device)
    if request and obstacle:
        raise UserError(f"--use_compile 1 cannot work here: {obstacle}. Mend that, or pass --use_compile 0.")
    if request:
        return True, "as asked"
    if obstacle:
        return False, obstacle
    if runtime.device.type not in SHORTEST_RUN_SECONDS:
        return False, f"not known to pay on {runtime.device.type}"
    if run_seconds < SHORTEST_RUN_SECONDS[runtime.device.type]:
        return False, "the run is too short to repay it"
    return True, "the run is long enough to repay it"


def _obstacle(device: torch.device) -> str | None:
    if device.type in ("cuda", "xpu") and importlib.util.find_spec("triton") is None:
        return "Triton is missing"
    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (7, 0):
        return "Triton needs a newer card"
    compiler = os.environ.get("CXX") or {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    if device.type != "mps" and shutil.which(compiler) is None:
        return f"the C++ compiler {compiler} is missing"
    if device.type != "mps" and not any(Path(folder, "Python.h").is_file() for folder in _include_folders()):
        return "Python's C headers are missing (on Debian, python3-dev)"
    return None


def _include_folders() -> list[str]:
    return [sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")]
