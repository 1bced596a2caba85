"""Matrices in 4 bits for x86, where torch's int4 product is slower than reading 8-bit weights.

The kernel is in int4_x86.cpp, and is compiled when a process first needs it. It reads tiles of 16 outputs and one
block of inputs: 256 bytes of codes, and then the 16 scales in float16. Each 32 bits of codes belong to one output, and
hold 8 inputs: the even ones in the low half, and the odd ones in the high half.
"""

import ctypes
import logging
import math
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compiler import cpp_compiler
from ...proof.fast_path import FastPath
from ...proof.trial import Case
from ...runtime import Runtime
from .int4 import KERNEL_ROWS, plain_products, random_blocks, sliced_products
from .matrix import ANY_ROWS, BLOCK_SIZE, Floats, QuantizedMatrix, pad_outputs, padded

log = logging.getLogger(__name__)

TILE_HEIGHT = 16
CODE_BYTES = TILE_HEIGHT * BLOCK_SIZE // 2
FLAGS = ("-O3", "-mavx2", "-mfma", "-mf16c", "-fopenmp", "-shared", "-fPIC")


class TiledMatrix(QuantizedMatrix):
    def __init__(self, tiles: Tensor, outputs: int, runtime: Runtime) -> None:
        """`tiles` is [outputs / 16, blocks, 288] bytes."""
        super().__init__(outputs, tiles.size(1) * BLOCK_SIZE, runtime)
        self._tiles = tiles
        # It outruns a product in float32 at any size, but not one in bfloat16.
        self.kernel_rows = ANY_ROWS if runtime.prompt_dtype == torch.float32 else KERNEL_ROWS

    @classmethod
    def pack(cls, codes: Tensor, scales: Tensor, runtime: Runtime) -> "TiledMatrix":
        """Take `codes` [outputs, blocks, 32] and `scales` [outputs, blocks, 1]."""
        blocks = codes.size(1)
        low, high = pad_outputs(codes).view(-1, TILE_HEIGHT, blocks, 4, 2, 2, 2).unbind(-2)
        pairs = (low | high << 4).permute(0, 2, 3, 1, 5, 4).flatten(2)
        halves = pad_outputs(scales).half().view(-1, TILE_HEIGHT, blocks).mT.flatten().view(torch.uint8)
        return cls(torch.cat([pairs, halves.view(len(pairs), blocks, -1)], dim=-1), len(codes), runtime)

    @property
    def nbytes(self) -> int:
        return self._tiles.nbytes

    def narrow(self, start: int, outputs: int) -> "TiledMatrix":
        tiles = self._tiles[start // TILE_HEIGHT : padded(start + outputs) // TILE_HEIGHT]
        return TiledMatrix(tiles, outputs, self.runtime)

    def rows(self, indices: Tensor) -> Tensor:
        tiles, within = indices // TILE_HEIGHT, indices % TILE_HEIGHT
        pairs = self._tiles[..., :CODE_BYTES].unflatten(2, (4, TILE_HEIGHT, 2, 2))[tiles, :, :, within].mT
        levels = torch.stack([pairs & 15, pairs >> 4], dim=-2).flatten(2).float() - 8
        return (levels * self._tiles[..., CODE_BYTES:].view(torch.float16)[tiles, :, within, None]).flatten(1)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        transposed: Tensor = torch.ops.kindling.tiles_transposed(self._tiles)
        return transposed[:, : self.outputs].to(dtype).T

    def times_vector(self, x: Floats) -> Floats:
        return _product(self._tiles, x)[:, : self.outputs]

    def _kernel_product(self, x: Tensor) -> Tensor:
        output: Tensor = torch.ops.kindling.tiles_product(self._tiles, x.detach().float())
        return output[:, : self.outputs].to(x.dtype).contiguous()


def has_tiled_product(runtime: Runtime) -> bool:
    is_x86 = runtime.capabilities.int8_kernel == "blocks" and sys.platform == "linux"
    return is_x86 and _kernels() is not None and TILED_PRODUCT.works(Case(runtime.device))


@cache
def _kernels() -> Any:
    """Compile the kernels. No copy is kept, since a library in a folder of models would be code that came with them."""
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(__file__).with_suffix(".cpp"), Path(folder, "int4.so")
        try:
            subprocess.run([cpp_compiler(), *FLAGS, source, "-o", path], capture_output=True, check=True)
            library = ctypes.CDLL(str(path))
        except (OSError, subprocess.CalledProcessError):
            log.warning(f"4 bits will be slow here, because {cpp_compiler()} is missing or cannot build their kernel.")
            return None
    library.product.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_long] * 4
    library.dequantize.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_long] * 3
    return library


def _product(tiles: Tensor, x: Floats) -> Floats:
    rows, blocks, outputs = len(x), tiles.size(1), len(tiles) * TILE_HEIGHT
    x = np.ascontiguousarray(x, np.float32).reshape(rows, blocks * BLOCK_SIZE)  # The kernel checks no size.
    output = np.empty((rows, outputs), np.float32)
    addresses = tiles.data_ptr(), x.ctypes.data, output.ctypes.data
    _kernels().product(*addresses, rows, blocks, outputs, torch.get_num_threads())
    return output


def _room_for_transposed(tiles: Tensor) -> Tensor:
    return tiles.new_empty(tiles.size(1) * BLOCK_SIZE, tiles.size(0) * TILE_HEIGHT, dtype=torch.float32)


def _transposed(tiles: Tensor) -> Tensor:
    output = _room_for_transposed(tiles)
    _kernels().dequantize(tiles.data_ptr(), output.data_ptr(), tiles.size(1), output.size(1), torch.get_num_threads())
    return output


# As operators, the kernels can stand in a compiled block. The compiler takes a result's shape from the "Meta" form.
OPERATORS = torch.library.Library("kindling", "FRAGMENT")
OPERATORS.define("tiles_product(Tensor tiles, Tensor x) -> Tensor")
OPERATORS.impl("tiles_product", lambda tiles, x: torch.from_numpy(_product(tiles, x.numpy())), "CPU")
OPERATORS.impl("tiles_product", lambda tiles, x: x.new_empty(x.size(0), tiles.size(0) * TILE_HEIGHT), "Meta")
OPERATORS.define("tiles_transposed(Tensor tiles) -> Tensor")
OPERATORS.impl("tiles_transposed", _transposed, "CPU")
OPERATORS.impl("tiles_transposed", _room_for_transposed, "Meta")


def _tiled_products(x: Tensor, codes: Tensor, scales: Tensor) -> list[Tensor]:
    by_output = codes.unflatten(1, (-1, BLOCK_SIZE)), scales.transpose(0, 1)
    return sliced_products(TiledMatrix.pack(*by_output, Runtime(x.device)), x)


TILED_PRODUCT = FastPath(
    "the 4-bit product for x86",
    _tiled_products,
    plain_products,
    partial(random_blocks, blocks=3),
    max_slowdown=math.inf,
)
