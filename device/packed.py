"""Attention in packed rows, where a position may see only a part of what is before it.

What it may see is its path: its own document, or its prompt and its own reply. Short rows get a mask. In long ones a
mask would cost the square of the row, so each path is taken out and given plain causal attention.
"""

from collections import defaultdict
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from .attention import Attend, causal_attention, lower_triangle, masked_causal_attention, repeat_heads
from .kernels import has_flash_kernels
from .runtime import Runtime

LONGEST_MASKED_ROW = 384
CAUSAL = (-1, 0)  # As the varlen kernel spells it.

Path = NDArray[np.int64]  # Places in the flattened batch.


def document_attention(documents: Tensor, runtime: Runtime) -> Attend:
    """Causal attention that stays inside each document. `documents` is [rows, length], on the CPU."""
    return tree_attention(documents, torch.zeros_like(documents), runtime)


def tree_attention(trees: Tensor, branches: Tensor, runtime: Runtime) -> Attend:
    """Causal attention within each tree, where a position sees the trunk (branch 0) and its own branch."""
    if runtime.dtype != torch.float32 and has_flash_kernels(runtime.device):
        return _varlen(_paths(trees, branches), trees.size(1), runtime)
    if trees.size(1) > LONGEST_MASKED_ROW:
        return _ByPath(_paths(trees, branches), runtime)
    trees, branches = runtime.put(trees), runtime.put(branches)
    same_tree, seen = trees[:, None, :, None] == trees[:, None, None, :], branches[:, None, None, :]
    visible = same_tree & ((seen == 0) | (seen == branches[:, None, :, None]))
    return partial(masked_causal_attention, visible=visible & lower_triangle(trees.size(1), runtime.device))


def _paths(trees: Tensor, branches: Tensor) -> list[Path]:
    """Together they hold every position. Padding is a document like any other."""
    changes = (trees[:, 1:] != trees[:, :-1]) | (branches[:, 1:] != branches[:, :-1])
    starts = F.pad(changes, (1, 0), value=True).flatten().nonzero().flatten()
    trunks: dict[tuple[int, int], Path] = {}
    paths, branched = [], set()
    kinds = zip(trees.flatten()[starts].tolist(), branches.flatten()[starts].tolist(), strict=True)
    for (start, end), (tree, branch) in zip(pairwise([*starts.tolist(), trees.numel()]), kinds, strict=True):
        key, own = (start // trees.size(1), tree), np.arange(start, end)
        if branch:
            paths.append(np.concatenate([trunks.get(key, own[:0]), own]))
            branched.add(key)
        else:
            trunks[key] = own
    return [trunk for key, trunk in trunks.items() if key not in branched] + paths


class _ByPath:
    """Paths of about one length make a batch. Each is padded at its end, where no real position looks."""

    def __init__(self, paths: list[Path], runtime: Runtime) -> None:
        alike = defaultdict(list)
        for path in paths:
            alike[runtime.round_up(len(path) + -len(path) % 32)].append(path)
        tables = []
        for length, members in alike.items():
            tables.append(np.full((runtime.round_up(len(members)), length), -1))
            for row, path in zip(tables[-1], members, strict=False):
                row[: len(path)] = path
        self._shapes = [table.shape for table in tables]
        self._out, self._back = _routes(np.concatenate([table.ravel() for table in tables]), runtime)

    # Its shapes change with every batch. Unlike `torch.compiler.disable`, this does not import the compiler at once.
    @torch._disable_dynamo  # type: ignore[attr-defined]
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        sizes = [rows * length for rows, length in self._shapes]
        batches = zip(*(_flat(x).index_select(0, self._out).split(sizes) for x in (query, key, value)), strict=True)
        outputs = [
            _flat(causal_attention(*(x.unflatten(0, shape).transpose(1, 2) for x in batch)))
            for shape, batch in zip(self._shapes, batches, strict=True)
        ]
        return _unflat(torch.cat(outputs).index_select(0, self._back), query)


def _varlen(paths: list[Path], longest: int, runtime: Runtime) -> Attend:
    """CUDA's flash kernel takes paths end to end, as documents already lie."""
    from torch.nn.attention.varlen import varlen_attn

    places = np.concatenate(paths)
    offsets = runtime.put(torch.tensor([0, *map(len, paths)]).cumsum(0, dtype=torch.int32))
    routes = None if (np.diff(places) == 1).all() else _routes(places, runtime)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        q, k, v = map(_flat, (query, *repeat_heads(query, key, value)))
        width = query.size(-1)
        if routes:
            q, k, v = (x.index_select(0, routes[0]) for x in (q, k, v))
        if width % 8:  # The kernel takes no other.
            q, k, v = (F.pad(x, (0, -width % 8)) for x in (q, k, v))
        output = varlen_attn(q, k, v, offsets, offsets, longest, longest, scale=width**-0.5, window_size=CAUSAL)
        assert isinstance(output, Tensor)
        return _unflat((output.index_select(0, routes[1]) if routes else output)[..., :width], query)

    return attend


def _routes(places: Path, runtime: Runtime) -> tuple[Tensor, Tensor]:
    """The indices that take positions out to `places`, in which -1 is padding, and those that bring one copy back."""
    found, first = np.unique(places, return_index=True)
    return runtime.put(torch.from_numpy(places.clip(min=0))), runtime.put(torch.from_numpy(first[found >= 0]))


def _flat(heads: Tensor) -> Tensor:
    """[rows, heads, length, width] as [positions, heads, width]."""
    return heads.transpose(1, 2).flatten(0, 1)


def _unflat(flat: Tensor, like: Tensor) -> Tensor:
    return flat.view(like.size(0), like.size(2), *flat.shape[1:]).transpose(1, 2)
