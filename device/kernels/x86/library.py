"""Compile the C++ files of this folder into a library for float32, and one for bfloat16."""

import ctypes
import hashlib
import logging
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....base.files import atomic_write
from ...capabilities import capabilities
from ...compiler import cpp_compiler

log = logging.getLogger(__name__)

FOLDER = Path(__file__).parent
FLAGS = "-x c++ -std=c++17 -O3 -mavx2 -mfma -mf16c -fopenmp -shared -fPIC"
FLAGS += " -fno-math-errno -fno-trapping-math -fno-strict-aliasing"
BUILDS = {  # Each library has these files, joined in order, and these further flags.
    torch.float32: ("elementwise floats integers tiles transformer", "-DNumber=float"),
    torch.bfloat16: (
        "bfloat16 bytes elementwise attention",
        "-mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mavx512bf16",
    ),
}


def has_kernels(device: torch.device, dtype: torch.dtype = torch.float32) -> bool:
    cpu = capabilities(device)
    can_run = cpu.x86_kernels and (dtype is torch.float32 or (dtype is torch.bfloat16 and cpu.bfloat16_and_vnni))
    return can_run and kernels(dtype) is not None


def takes(*tensors: Tensor) -> bool:
    """Return whether these tensors have one type, and its kernels can read them as they are."""
    dtype = tensors[0].dtype
    are_plain = all(each.dtype is dtype and each.is_contiguous() for each in tensors)
    return are_plain and has_kernels(tensors[0].device, dtype)


def call(name: str, *arguments: Tensor | float, dtype: torch.dtype = torch.float32) -> None:
    """Call a kernel of that type's library with the tensors' addresses, and last with the number of threads."""
    values = [each.data_ptr() if isinstance(each, Tensor) else each for each in arguments]
    getattr(kernels(dtype), name)(*values, torch.get_num_threads())


@cache
def kernels(dtype: torch.dtype) -> Any:
    """Return the library, or None if it cannot be built. Its functions take addresses, and check no size.

    It is kept in the user's cache, and never beside a model, where it would be code that came with a download.
    """
    names, flags = BUILDS[dtype]
    source = "\n".join((FOLDER / f"{name}.cpp").read_text(encoding="utf-8") for name in names.split())
    command = [cpp_compiler(), *FLAGS.split(), *flags.split()]
    digest = hashlib.sha256(f"{command} {source}".encode()).hexdigest()[:16]
    path = Path(torch.hub.get_dir()).with_name("kindling") / f"x86-{digest}.so"
    try:
        library = _load(command, source, path)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = next((line for line in (getattr(error, "stderr", "") or "").splitlines() if "error" in line), error)
        log.warning(
            f"The CPU will be slower than it could be, because {cpp_compiler()} cannot build its kernels: {reason}"
        )
        return None
    for name, parameters in re.findall(r'extern "C" void (\w+)\((.*?)\)', source, re.DOTALL):
        getattr(library, name).argtypes = [_c_type(parameter) for parameter in parameters.split(",")]
    return library


def _load(command: list[str], source: str, path: Path) -> ctypes.CDLL:
    with suppress(OSError):  # It is not built yet, or is damaged.
        return ctypes.CDLL(str(path))
    log.info("Building the kernels for this CPU, which takes a few seconds, once.")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, path.name)
        command = [*command, "-", "-o", str(built)]
        subprocess.run(command, input=source, capture_output=True, text=True, errors="replace", check=True)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as temporary:
                shutil.copy(built, temporary)
        except OSError as error:
            log.info(f"{path.parent} cannot be written ({error.strerror}), so they are built in every run.")
        return ctypes.CDLL(str(built))


def _c_type(parameter: str) -> Any:
    return ctypes.c_void_p if "*" in parameter else ctypes.c_float if "float" in parameter else ctypes.c_long
