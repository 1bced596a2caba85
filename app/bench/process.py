"""Each contestant runs in a process of its own, so that neither inherits the other's memory or warm caches."""

import subprocess
import sys

from ...device.errors import UserError


def run_module(module: str, *arguments: str) -> str:
    """Returns what it printed."""
    done = subprocess.run([sys.executable, "-m", module, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(f"{module} failed:\n{done.stderr[-2000:]}")
    return done.stdout
