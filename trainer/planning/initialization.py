"""Embeddings from counts: tokens that have similar neighbors get similar vectors.

A short run meets most tokens too rarely to learn that by gradient descent. Counting the neighbors takes seconds. The
vectors are the leading singular vectors of the counts' square roots, as in Hellinger PCA (Lebret and Collobert 2014).
"""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...dataset.packing import TextRows
from ...device.distributed.world import World
from ...model.language_model import LanguageModel
from ..data import PackedData, TrainingData
from ..settings import TrainSettings
from .optimization import REGULARIZED_EPOCHS

log = logging.getLogger(__name__)

# The gain shrinks as a run gets longer, and it has not been measured on little text. See benchmarks/learning.md.
MIN_DATA_TOKENS = 500_000
MAX_RUN_TOKENS = 1_500_000

MAX_COUNTED_TOKENS = 1_000_000  # This bounds the time and the memory.
NEIGHBORS = {(1,): 1.0, (2, 3): 0.5}  # The distances that are counted together, and their weight.
POWER_ITERATIONS = 8
LOGIT_SCALE = 1.7  # This is the last norm's weight, times the square root of the width.


def choose_embedding_init(settings: TrainSettings, data_tokens: int, epochs: float) -> str:
    """Return the value of --embedding_init for a new model that is pretrained for this many epochs."""
    is_real_text = bool(settings.data.data_path) and data_tokens >= MIN_DATA_TOKENS
    is_short = epochs < REGULARIZED_EPOCHS and epochs * data_tokens <= MAX_RUN_TOKENS
    return "cooccurrence" if is_real_text and is_short else "random"


@torch.no_grad()
def init_from_cooccurrence(model: LanguageModel, data: TrainingData, seed: int, world: World) -> None:
    """Replace the embeddings, which are also the LM head. Only training text is counted, and no held-out text."""
    assert isinstance(data, PackedData) and isinstance(data.train, TextRows)
    vocab_size, width = model.backbone.head.shape
    table = None
    if world.is_main:  # Another machine could round differently, so the other ranks take this one's table.
        text = data.train
        num_rows = min(len(text), math.ceil(MAX_COUNTED_TOKENS / text.length))
        rows = np.linspace(0, len(text), num_rows, endpoint=False, dtype=np.int64)
        input_ids = torch.cat([text.batch(part.tolist()).input_ids for part in np.array_split(rows, 16) if len(part)])
        log.info(f"Embeddings: from the neighbors of {input_ids.numel():,} tokens (--embedding_init)")
        table = cooccurrence_embeddings(input_ids, vocab_size, width, seed)
    table = world.broadcast(table)
    assert table is not None
    # The table's vectors are far longer than random ones, so that the first updates do not overwrite them. Without a
    # smaller last norm, the logits would start far too large.
    model.backbone.head.copy_(table)
    model.backbone.named_weights(model.backbone.state_dict())["model.norm.weight"].fill_(LOGIT_SCALE / math.sqrt(width))


class SparseMatrix(NamedTuple):
    """A square matrix in compressed rows. `embedding_bag` is torch's fastest product with one on a CPU."""

    columns: Tensor
    row_starts: Tensor
    values: Tensor

    @classmethod
    def from_entries(cls, rows: Tensor, columns: Tensor, values: Tensor, size: int) -> "SparseMatrix":
        sorted_rows, order = rows.sort(stable=True)
        return cls(columns[order], torch.searchsorted(sorted_rows, torch.arange(size)), values[order])

    def __matmul__(self, dense: Tensor) -> Tensor:
        return F.embedding_bag(self.columns, dense, self.row_starts, mode="sum", per_sample_weights=self.values)


def cooccurrence_embeddings(input_ids: Tensor, vocab_size: int, width: int, seed: int) -> Tensor:
    """Return a table [vocab_size, width] from rows of text [rows, length]. Each vector has a mean square of 1."""
    generator = torch.Generator().manual_seed(seed)
    token_counts = input_ids.flatten().bincount(minlength=vocab_size)
    matrices = [_neighbor_matrices(input_ids, token_counts, *group) for group in NEIGHBORS.items()]

    def times_gram(vectors: Tensor) -> Tensor:
        """Multiply by M M^T, where a token's row of M has its neighbors on both sides."""
        products = [after @ (before @ vectors) + before @ (after @ vectors) for after, before in matrices]
        return torch.stack(products).sum(0)

    rank = min(width, vocab_size)
    basis = torch.randn(vocab_size, rank, generator=generator)
    for _ in range(POWER_ITERATIONS):
        basis = torch.linalg.qr(times_gram(basis)).Q.contiguous()
    variances, components = torch.linalg.eigh(basis.T @ times_gram(basis))
    vectors = basis @ components * variances.clamp(min=0).sqrt()

    # A random rotation spreads the large components over all features, since AdamW moves each feature alike.
    rotation = torch.linalg.qr(torch.randn(width, rank, generator=generator)).Q
    vectors = vectors @ rotation.T
    unseen = token_counts == 0  # Such tokens, as the chat template's are, would otherwise all be zero.
    vectors[unseen] = torch.randn(int(unseen.sum()), width, generator=generator)
    return F.rms_norm(vectors, (width,))


def _neighbor_matrices(
    input_ids: Tensor, token_counts: Tensor, distances: Sequence[int], weight: float
) -> tuple[SparseMatrix, SparseMatrix]:
    """Return how strongly each token is followed by each other one at these distances, and the transpose of that."""
    size = len(token_counts)
    pairs = torch.cat([(input_ids[:, :-distance] * size + input_ids[:, distance:]).flatten() for distance in distances])
    pairs, pair_counts = pairs.unique(return_counts=True)
    first = pairs // size
    second = pairs % size
    scales = (token_counts + 1).rsqrt()  # Else the most frequent tokens would decide every component.
    values = weight * (pair_counts * scales[first] * scales[second]).sqrt()
    after = SparseMatrix.from_entries(first, second, values, size)
    before = SparseMatrix.from_entries(second, first, values, size)
    return after, before
