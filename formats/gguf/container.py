"""Parse a GGUF file: its keys, and where each tensor lies.

The gguf package's reader makes several arrays for every string, and so takes about twenty times as long.
"""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType as ValueType
from torch import Tensor

from ...base.errors import UserError

MAGIC = b"GGUF"
VERSIONS = (2, 3)
CHUNK = 1 << 22  # This many weights are quantized or dequantized at a time.
FLOAT_TYPES = {TensorType.F32: torch.float32, TensorType.F16: torch.float16, TensorType.BF16: torch.bfloat16}
NUMBER_TYPES = gguf.GGUFReader.gguf_scalar_to_np


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]  # In torch's order.
    tensor_type: TensorType
    offset: int  # From the start of the tensors' data.

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_to_byte_shape(self.shape, self.tensor_type)


@dataclass(frozen=True)
class GgufFile:
    path: Path
    keys: dict[str, Any]
    tensors: dict[str, StoredTensor]
    data_start: int

    @classmethod
    def open(cls, path: Path) -> "GgufFile":
        """Read the header. Raise `UserError` if it is damaged, or if the file is shorter than it says."""
        try:
            header = Header(path)
            keys = dict(header.read_keys())
            tensors = dict(header.read_tensor() for _ in range(header.tensor_count))
            data_start = header.position + -header.position % keys.get("general.alignment", 32)
            size = max((data_start + each.offset + prod(each.byte_shape) for each in tensors.values()), default=0)
        except (ValueError, TypeError, ZeroDivisionError, struct.error) as error:
            raise UserError(f"{path} is not a whole GGUF file ({error}). Copy or download it again.") from None
        if size > len(header.data):
            raise UserError(
                f"{path} is cut short: it has {len(header.data):,} of its {size:,} bytes. Copy or download it again."
            )
        return cls(path, keys, tensors, data_start)

    def read(self, name: str) -> Tensor:
        """Return a tensor. One of floats stays on disk until it is used, and a quantized one becomes float32."""
        stored = self.tensors[name]
        data = self.read_bytes(name)
        if stored.tensor_type in FLOAT_TYPES:
            return data.view(FLOAT_TYPES[stored.tensor_type])
        rows = data.view(-1, data.size(-1)).numpy()
        values = np.empty((len(rows), stored.shape[-1]), np.float32)
        step = max(1, CHUNK // stored.shape[-1])
        try:
            for start in range(0, len(rows), step):
                values[start : start + step] = gguf.dequantize(rows[start : start + step], stored.tensor_type)
        except NotImplementedError:
            raise _unknown_type(self.path, stored.tensor_type.name) from None
        return torch.from_numpy(values).view(stored.shape)

    def read_bytes(self, name: str) -> Tensor:
        stored = self.tensors[name]
        return torch.from_numpy(np.memmap(self.path, np.uint8, "c", self.data_start + stored.offset, stored.byte_shape))

    def meta_tensor(self, name: str) -> Tensor:
        """Return a tensor that has only the shape, which costs nothing."""
        return torch.empty(self.tensors[name].shape, device="meta")


class Header:
    """A cursor in the header, which has the keys and then the tensors. Damage raises `ValueError` or `struct.error`."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise ValueError("it does not begin as one")
            self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.path = path
        self.position = len(MAGIC)
        version, self.tensor_count, self.key_count = self._unpack("IQQ")
        if version not in VERSIONS:
            raise ValueError(f"its version is {version}, and only 2 and 3 are known")

    def read_keys(self) -> Iterator[tuple[str, Any]]:
        for _ in range(self.key_count):
            yield self._string(), self._value(*self._unpack("I"))

    def read_tensor(self) -> tuple[str, StoredTensor]:
        name = self._string()
        (dims,) = self._unpack("I")
        shape = self._unpack(f"{dims}Q")[::-1]
        type_number, offset = self._unpack("IQ")
        if not shape or 0 in shape:
            raise ValueError("a tensor is empty")
        if type_number not in gguf.GGML_QUANT_SIZES:
            raise _unknown_type(self.path, type_number)
        return name, StoredTensor(shape, TensorType(type_number), offset)

    def _value(self, value_type: int) -> Any:
        if value_type == ValueType.STRING:
            return self._string()
        if value_type != ValueType.ARRAY:
            (number,) = self._numbers(value_type, 1)
            # The shortest digits that give a float32 are those that were written: 1e-05, and not 9.99999974e-06.
            return float(str(number)) if value_type == ValueType.FLOAT32 else number.item()
        item_type, count = self._unpack("IQ")
        if item_type == ValueType.STRING:
            return [self._string() for _ in range(count)]
        return self._numbers(item_type, count).tolist()

    def _numbers(self, value_type: int, count: int) -> np.ndarray[Any, Any]:
        if value_type not in NUMBER_TYPES:
            raise ValueError(f"a key has the unknown type {value_type}")
        dtype = np.dtype(NUMBER_TYPES[ValueType(value_type)]).newbyteorder("<")
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _string(self) -> str:
        return self._take(*self._unpack("Q")).decode(errors="replace")

    def _unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def _take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if self.position > len(self.data):
            raise ValueError("its header reaches past its end")
        return self.data[start : self.position]


def _unknown_type(path: Path, tensor_type: object) -> UserError:
    return UserError(
        f"{path} has tensors of type {tensor_type}, which the installed gguf package cannot read. "
        "Choose another quantization, such as Q8_0 or Q4_K_M."
    )
