"""Attention in packed rows, where a position may see only a part of what is before it.

A position sees its own sequence. Where several completions share a prefix, it sees the prefix and its own completion.
Some kernels take the sequences end to end. Without one, short rows get a mask. In long ones a mask would cost the
square of the length, so the sequences are taken apart and each is given plain causal attention.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..proof.fast_path import FastPath
from ..proof.trial import Draw
from ..runtime import Runtime
from .attention import (
    additive_mask,
    causal_attention,
    plain_attention,
    repeat_kv,
    takes_flash,
    tried_heads,
    tried_length,
)
from .x86.attention import X86Attention, suits_x86

# (query, key, value) -> output, each [tokens, heads, head_dim], with the batch's rows end to end.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
# A layout holds only small index tensors, already on the device. Calling it builds the attention for one forward pass.
Layout = Callable[[], Attend]
Indices = NDArray[np.int64]

CAUSAL_WINDOW = (-1, 0)  # This is how the varlen kernel spells causal attention.
SHORTEST_LONE_SEQUENCE = 64  # Below this mean length, a call for each sequence costs more than batching them.
VARLEN_TAKES_GROUPED_QUERIES = torch.torch_version.TorchVersion(torch.__version__) >= "2.13"


def attend_in_rows(query: Tensor, key: Tensor, value: Tensor, rows: int, mask: Tensor | None = None) -> Tensor:
    """Apply causal attention within each of `rows` equally long rows."""
    length = len(query) // rows
    if mask is None and key.shape == value.shape and len(key) == len(query) and suits_x86(query.device, query.dtype):
        offsets = torch.arange(rows + 1, dtype=torch.int32) * length
        return _attend_on_x86(query, key, value, offsets, length, lambda *_: _attend_by_torch(query, key, value, rows))
    return _attend_by_torch(query, key, value, rows, mask)


def _attend_by_torch(query: Tensor, key: Tensor, value: Tensor, rows: int, mask: Tensor | None = None) -> Tensor:
    query, key, value = (heads.unflatten(0, (rows, -1)).transpose(1, 2) for heads in (query, key, value))
    return causal_attention(query, key, value, mask).transpose(1, 2).flatten(0, 1)


@torch._disable_dynamo  # type: ignore[attr-defined]
def _attend_on_x86(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, max_length: int, fallback: Callable[..., Tensor]
) -> Tensor:
    return X86_ATTENTION(query, key, value, offsets, max_length, fallback=fallback)


def attend_in_window(query: Tensor, key: Tensor, value: Tensor, rows: int, window: int | None) -> Tensor:
    """Like `attend_in_rows`, where a position sees only the last `window` tokens. The keys may begin earlier."""
    queries, keys = len(query) // rows, len(key) // rows
    if queries == keys and keys <= (window or keys):
        return attend_in_rows(query, key, value, rows)
    visible = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=query.device).tril_(keys - queries)
    if window:
        visible.triu_(keys - queries - window + 1)
    return attend_in_rows(query, key, value, rows, additive_mask(visible, query.dtype))


def causal_layout(rows: int) -> Layout:
    return lambda: partial(attend_in_rows, rows=rows)


def packed_layout(sequence_ids: Indices, completion_ids: Indices | None, runtime: Runtime) -> Layout:
    """Return the layout of rows [rows, length] in which each position names its sequence and its completion.

    Completion 0 is a sequence's shared prefix. Without `completion_ids`, each sequence is all prefix.
    """
    device, length = runtime.capabilities, sequence_ids.shape[1]
    has_flash = device.varlen_attention and runtime.dtype != torch.float32
    uses_varlen = has_flash or suits_x86(runtime.device, runtime.dtype)
    if length <= device.max_masked_length and not uses_varlen:
        completions = None if completion_ids is None else runtime.put(completion_ids)
        return partial(_masked_attend, runtime.put(sequence_ids), completions, runtime.dtype)
    sequences = unpack(sequence_ids, completion_ids)
    attend = VarlenAttention(sequences, length, runtime) if uses_varlen else separate_attention(sequences, runtime)
    return lambda: attend


def separate_attention(sequences: list[Indices], runtime: Runtime, window: int | None = None) -> Attend:
    """Return attention within each of the sequences, which are given as indices of tokens.

    In float32, a CPU runs any shape equally well. So it takes long sequences where they lie, with no copy or padding.
    """
    indices = np.concatenate(sequences)
    takes_any_shape = not runtime.is_accelerator and runtime.dtype == torch.float32
    are_long = len(indices) >= SHORTEST_LONE_SEQUENCE * len(sequences)
    if takes_any_shape and are_long and np.array_equal(indices, np.arange(len(indices))):
        return partial(_attend_one_by_one, lengths=[len(sequence) for sequence in sequences], window=window)
    return BucketedAttention(sequences, runtime, window)


@torch._disable_dynamo  # type: ignore[attr-defined]
def _attend_one_by_one(query: Tensor, key: Tensor, value: Tensor, lengths: list[int], window: int | None) -> Tensor:
    sequences = zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True)
    return torch.cat([attend_in_window(q, k, v, 1, window) for q, k, v in sequences])


def prefixed_layout(sequence_ids: Indices, prefix_len: int, runtime: Runtime) -> Layout:
    """Return the layout of one prefix, and after it rows [rows, length] whose every sequence continues that prefix."""
    return partial(_prefixed_attend, runtime.put(sequence_ids), prefix_len, runtime.dtype)


def _prefixed_attend(sequence_ids: Tensor, prefix_len: int, dtype: torch.dtype) -> Attend:
    mask = F.pad(additive_mask(_same_sequence(sequence_ids), dtype), (prefix_len, 0))
    return partial(_attend_after_prefix, mask=mask)


def _attend_after_prefix(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """The prefix attends to itself. Each row attends to the prefix's keys and values, and then to its own."""
    rows, _, length, num_keys = mask.shape
    sizes = [num_keys - length, rows * length]
    prefix, rest = zip(*(heads.split(sizes) for heads in (query, key, value)), strict=True)
    query, key, value = (heads.unflatten(0, (rows, length)).transpose(1, 2) for heads in rest)
    prefix_key, prefix_value = (heads.transpose(0, 1).expand(rows, -1, -1, -1) for heads in prefix[1:])
    output = causal_attention(query, torch.cat([prefix_key, key], dim=2), torch.cat([prefix_value, value], dim=2), mask)
    return torch.cat([attend_in_rows(prefix[0], prefix[1], prefix[2], rows=1), output.transpose(1, 2).flatten(0, 1)])


def _same_sequence(sequence_ids: Tensor) -> Tensor:
    """Return whether each key is in the query's own sequence and not after it, as [rows, 1, queries, keys]."""
    return (sequence_ids[:, None, :, None] == sequence_ids[:, None, None, :]).tril_()


def _masked_attend(sequence_ids: Tensor, completion_ids: Tensor | None, dtype: torch.dtype) -> Attend:
    visible = _same_sequence(sequence_ids)
    if completion_ids is not None:
        of_key = completion_ids[:, None, None, :]
        visible &= (of_key == 0) | (of_key == completion_ids[:, None, :, None])
    return partial(attend_in_rows, rows=len(sequence_ids), mask=additive_mask(visible, dtype))


def unpack(sequence_ids: Indices, completion_ids: Indices | None) -> list[Indices]:
    """Return the token indices of each whole sequence, with a shared prefix repeated before each of its completions.

    Padding counts as a sequence like any other, so every token is in some sequence.
    """
    if completion_ids is None:
        completion_ids = np.zeros_like(sequence_ids)
    length = sequence_ids.shape[1]
    changes = (np.diff(sequence_ids, prepend=-1) != 0) | (np.diff(completion_ids, prepend=-1) != 0)
    prefixes: dict[tuple[int, int], Indices] = {}
    completed, has_completions = [], set()
    for start, end in pairwise([*np.flatnonzero(changes), sequence_ids.size]):
        owner, indices = (int(start // length), int(sequence_ids.flat[start])), np.arange(start, end)
        if completion_ids.flat[start]:
            completed.append(np.concatenate([prefixes.get(owner, indices[:0]), indices]))
            has_completions.add(owner)
        else:
            prefixes[owner] = indices
    return [prefix for owner, prefix in prefixes.items() if owner not in has_completions] + completed


class BucketedAttention:
    """Sequences of about one length make a batch. Each is padded at its end, where no real position looks."""

    def __init__(self, sequences: list[Indices], runtime: Runtime, window: int | None = None) -> None:
        self._window = window
        buckets = defaultdict(list)
        for sequence in sequences:
            buckets[runtime.round_up(len(sequence) + -len(sequence) % 32)].append(sequence)
        tables = []
        for length, members in buckets.items():
            table = np.full((runtime.round_up(len(members)), length), -1)
            for row, sequence in zip(table, members, strict=False):
                row[: len(sequence)] = sequence
            tables.append(table)
        self._shapes = [table.shape for table in tables]
        self._gather, self._restore = _gather_indices(np.concatenate([table.ravel() for table in tables]), runtime)

    # Its shapes change with every batch. Unlike `torch.compiler.disable`, this does not import the compiler at once.
    @torch._disable_dynamo  # type: ignore[attr-defined]
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        sizes = [rows * length for rows, length in self._shapes]
        queries, keys, values = (heads.index_select(0, self._gather).split(sizes) for heads in (query, key, value))
        buckets = zip(queries, keys, values, self._shapes, strict=True)
        outputs = [attend_in_window(q, k, v, rows, self._window) for q, k, v, (rows, _) in buckets]
        return torch.cat(outputs).index_select(0, self._restore)


class VarlenAttention:
    """FlashAttention and the kernel for x86 take sequences end to end, as they lie unless they share a prefix."""

    def __init__(self, sequences: list[Indices], max_length: int, runtime: Runtime) -> None:
        indices = np.concatenate(sequences)
        self._runtime, self._max_length = runtime, max_length
        self._bounds = np.cumsum([0, *map(len, sequences)], dtype=np.int32)
        self._offsets = runtime.put(self._bounds)
        self._reordering = None if (np.diff(indices) == 1).all() else _gather_indices(indices, runtime)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._reordering:
            query, key, value = (heads.index_select(0, self._reordering[0]) for heads in (query, key, value))
        if takes_flash(query):
            output = VARLEN_ATTENTION(query, key, value, self._offsets, self._max_length, fallback=self._in_buckets)
        elif key.shape == value.shape and suits_x86(query.device, query.dtype):
            output = _attend_on_x86(query, key, value, self._offsets, self._max_length, self._in_buckets)
        else:
            output = self._in_buckets(query, key, value)
        return output.index_select(0, self._reordering[1]) if self._reordering else output

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def _in_buckets(self, query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
        output: Tensor = self._buckets(query, key, value)
        return output

    @cached_property
    def _buckets(self) -> BucketedAttention:
        return BucketedAttention([np.arange(start, end) for start, end in pairwise(self._bounds)], self._runtime)


def _varlen_attention(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, max_length: int) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # This imports the compiler, which takes seconds.

    head_dim = query.size(-1)
    kernel = partial(varlen_attn, scale=head_dim**-0.5, window_size=CAUSAL_WINDOW)
    if VARLEN_TAKES_GROUPED_QUERIES:
        kernel = partial(kernel, enable_gqa=True)
    else:
        key, value = repeat_kv(query, key, value)
    if head_dim % 8:  # The kernel takes no other size.
        query, key, value = (F.pad(heads, (0, -head_dim % 8)) for heads in (query, key, value))
    output = kernel(query, key, value, offsets, offsets, max_length, max_length)
    assert isinstance(output, Tensor)
    return output[..., :head_dim] if head_dim % 8 else output


def _plain_varlen_attention(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, _: int) -> Tensor:
    lengths = offsets.diff().tolist()
    sequences = zip(*(heads.transpose(0, 1)[None].split(lengths, dim=2) for heads in (query, key, value)), strict=True)
    return torch.cat([plain_attention(q, k, v, None) for q, k, v in sequences], dim=2)[0].transpose(0, 1)


def _varlen_sizes(query: Tensor, key: Tensor, _value: Tensor, _offsets: Tensor, max_length: int) -> dict[str, int]:
    _, heads, head_dim = query.shape
    return {"heads": heads, "kv_heads": key.size(1), "head_dim": head_dim, "length": tried_length(max_length)}


def _varlen_example(
    draw: Draw, heads: int, kv_heads: int, head_dim: int, length: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
    heads, kv_heads = tried_heads(heads, kv_heads, length * length)
    offsets = torch.tensor([0, 19, 1, length, 67]).cumsum(0, dtype=torch.int32)
    query, key, value = (draw(int(offsets[-1]), count, head_dim) for count in (heads, kv_heads, kv_heads))
    return query, key, value, offsets, length


VARLEN_ATTENTION = FastPath(
    "varlen attention", _varlen_attention, _plain_varlen_attention, _varlen_example, _varlen_sizes, always_trains=True
)
X86_ATTENTION: FastPath[Tensor, Tensor, Tensor, Tensor, int, Tensor] = FastPath(
    "attention for x86", X86Attention.apply, _plain_varlen_attention, _varlen_example, _varlen_sizes, always_trains=True
)


def _gather_indices(indices: Indices, runtime: Runtime) -> tuple[Tensor, Tensor]:
    """Return the indices that gather the tokens in this order, where -1 is padding, and those that undo it."""
    tokens, first_places = np.unique(indices, return_index=True)
    return runtime.put(indices.clip(min=0)), runtime.put(first_places[tokens >= 0])
