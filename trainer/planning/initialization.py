"""Start a new model's embeddings from counts in its training text, where that is known to pay."""

import logging
import math

import numpy as np
import torch

from ...dataset.packing import TextRows
from ...device.distributed.world import World
from ...model.language_model import LanguageModel
from ..data import PackedData, TrainingData
from ..settings import TrainSettings
from .cooccurrence import cooccurrence_embeddings, set_embeddings
from .repetition import REGULARIZED_EPOCHS

log = logging.getLogger(__name__)

# The gain shrinks as a run gets longer, and it has not been measured on little text. See benchmarks/learning.md.
MIN_DATA_TOKENS = 500_000
MAX_RUN_TOKENS = 1_500_000

MAX_COUNTED_TOKENS = 1_000_000  # This bounds the time and the memory.


def choose_embedding_init(settings: TrainSettings, data_tokens: int, epochs: float) -> str:
    """Return the value of --embedding_init for a new model that is pretrained for this many epochs."""
    is_real_text = bool(settings.data.data_path) and data_tokens >= MIN_DATA_TOKENS
    is_short = epochs < REGULARIZED_EPOCHS and epochs * data_tokens <= MAX_RUN_TOKENS
    return "cooccurrence" if is_real_text and is_short else "random"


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
    set_embeddings(model.backbone, table)
