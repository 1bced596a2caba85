"""Read, check and write a model's weights as safetensors files with transformers' tensor names."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ..base.errors import UserError
from ..base.files import atomic_write, read_json, write_json

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SHARD_BYTES = 600_000_000
MAPPED_BYTES = 16_000_000  # What is read through a mapping stays in memory until the mapping is closed.

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"

T = TypeVar("T")
Weights = Mapping[str, Tensor]  # The keys are transformers' tensor names.


class LazyWeights(Mapping[str, T]):
    """A mapping that makes each tensor on demand and keeps none, so iterating takes only one tensor's memory."""

    def __init__(self, names: Iterable[str], get_tensor: Callable[[str], T]) -> None:
        self._names = dict.fromkeys(names)
        self._get_tensor = get_tensor

    def __getitem__(self, name: str) -> T:
        if name not in self._names:
            raise KeyError(name)
        return self._get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with atomic_write(path) as temporary:
        try:
            safetensors.torch.save_file(dict(tensors), temporary, metadata={"format": "pt"})
        except SafetensorError as error:  # safetensors reports a full disk with its own exception.
            code = re.search(r"os error (\d+)", str(error))
            raise OSError(int(code[1]) if code else None, str(error), str(path)) from error
        # safetensors makes files that only their owner can read, so copy the folder's permissions.
        temporary.chmod(path.parent.stat().st_mode & 0o666)


def open_tensors(path: Path) -> Any:
    """Open a safetensors file. Its tensors are memory-mapped, so they take memory only while they are in use."""
    try:
        return safetensors.safe_open(path, "pt")
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Copy or download it again.") from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a whole file into memory. Windows could not delete or replace one that was still mapped."""
    file = open_tensors(path)
    return {name: file.get_tensor(name).clone() for name in file.offset_keys()}


class _ShardReader:
    """Read several tensors through one memory mapping, since opening a file parses its whole header.

    The file is mapped anew after MAPPED_BYTES. It also is for a tensor's second read, as the caller may have changed
    the first in place.
    """

    def __init__(self) -> None:
        self._shard: Path | None = None
        self._given: dict[str, int] = {}  # The size of each tensor that came from the current mapping.

    def read(self, shard: Path, name: str) -> Tensor:
        if shard != self._shard or name in self._given or sum(self._given.values()) > MAPPED_BYTES:
            self._shard, self._file, self._given = shard, open_tensors(shard), {}
        tensor: Tensor = self._file.get_tensor(name)
        self._given[name] = tensor.nbytes
        return tensor


_bulk_reader: ContextVar[_ShardReader] = ContextVar("bulk_reader")


@contextmanager
def reading_in_bulk() -> Iterator[None]:
    """Keep a file of weights open between tensors. Outside this block none stays open, as Windows would lock it."""
    token = _bulk_reader.set(_ShardReader())
    try:
        yield
    finally:
        _bulk_reader.reset(token)


def read_weights(folder: Path) -> Weights:
    """Open the folder's weights, sharded or not. Each tensor is read when it is asked for."""
    if (folder / WEIGHTS_FILE).is_file():
        shards = [folder / WEIGHTS_FILE]
    elif (folder / INDEX_FILE).is_file():
        weight_map = read_json(folder / INDEX_FILE).get("weight_map", {})
        shards = sorted({folder / Path(file).name for file in weight_map.values()})
    else:
        raise UserError(f"{folder} has no {WEIGHTS_FILE}. Pickled weights are not read: save them as safetensors.")
    shard_of = {name: shard for shard in shards for name in open_tensors(shard).keys()}  # noqa: SIM118  Not a dict.
    return LazyWeights(shard_of, lambda name: _bulk_reader.get(_ShardReader()).read(shard_of[name], name))


def write_weights(folder: Path, weights: Weights, dtype: torch.dtype) -> None:
    """Write the weights in `dtype`, one shard at a time, so that a large model is never entirely in memory."""
    from huggingface_hub import split_state_dict_into_shards_factory

    sizes = {name: weights[name].numel() * dtype.itemsize for name in weights}
    shards = split_state_dict_into_shards_factory(
        sizes,
        get_storage_size=lambda size: min(size, SHARD_BYTES),  # It would take a larger tensor out of its order.
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in shards.filename_to_tensors.items():
        write_tensors(folder / file, {name: cast_checked(weights[name], dtype, name) for name in names})
    if shards.is_sharded:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": shards.tensor_to_filename}
        write_json(folder / INDEX_FILE, index)


def cast_checked(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Return the tensor in `dtype`. Raise `UserError` if a value overflows or is NaN."""
    if not tensor.is_floating_point():
        return tensor
    result = tensor.to(dtype).contiguous()
    if not all(extreme.isfinite() for extreme in result.aminmax()):
        raise UserError(f"{name} holds values that are not finite in {dtype}. Choose a wider type, such as bf16.")
    return result


@reading_in_bulk()
def check_tensors(expected: Weights, found: Weights, source: object, expected_by: str) -> None:
    """Raise `UserError` if a tensor is missing, is unexpected, has the wrong shape or is not floating-point.

    The message names `source` as the file at fault, and `expected_by` as what it does not match.
    """
    missing = set(expected) - set(found)
    unexpected = set(found) - set(expected)
    for problem, names in (("lacks the", missing), ("has an unexpected", unexpected)):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise UserError(f"{source} {problem} tensor {min(names)}{more}, so it does not match {expected_by}.")
    for name, expected_tensor in expected.items():
        tensor = found[name]
        if tensor.shape != expected_tensor.shape or tensor.is_floating_point() != expected_tensor.is_floating_point():
            raise UserError(
                f"{source}: {name} is {tensor.dtype} {list(tensor.shape)}, "
                f"but {expected_by} calls for floats {list(expected_tensor.shape)}."
            )


def stored_tensors(module: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that a checkpoint holds. A tied one is yielded once, under its first name."""
    seen = set()
    for name, tensor in module.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor
