"""Quantize a model for export with the help of text, so that it predicts as it did in floats."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...base.errors import UserError
from ...device.memory import free_memory, release_memory
from ...device.runtime import Runtime
from ...formats.saved_model import SavedModel
from ...formats.weights import cast_checked
from ...model.language_model import LanguageModel
from ...model.loading import load_saved
from .distillation import Example, distill_scales, split, with_targets
from .rounding import mean_squares, round_model
from .text import MIN_GIVEN_TOKENS, first_tokens, in_rows, mixed_text, num_tokens, own_sources

log = logging.getLogger(__name__)

MIN_TOKENS = 4096
MAX_ROUNDING_TOKENS = 32768
PARAMETERS_PER_TOKEN = 250  # A small model has few scales, and needs little text.
# A token costs about this many forward passes, to be written, read by the teacher and rounded with. That gains
# more than distilling does, which gets the time that is left.
PASSES_PER_TOKEN = 9
TIMED_TOKENS = 256


def load_within_memory(saved: SavedModel, runtime: Runtime) -> LanguageModel | None:
    """Load a model in floats, or in 8 bits if those do not fit. Return None if neither does."""
    release_memory(runtime.device)
    room = free_memory(runtime.device) / (1.3 * saved.config.parameters())
    if room < 1:
        return None
    return load_saved(saved if room > runtime.dtype.itemsize else replace(saved, quantize="int8"), runtime)


@dataclass(frozen=True)
class Calibration:
    saved: SavedModel
    runtime: Runtime
    deadline: float
    rows: Tensor  # The text to round with, as ids [rows, length].
    examples: list[Example]  # The text to distill on.

    @classmethod
    def prepare(
        cls, saved: SavedModel, runtime: Runtime, paths: tuple[str, ...], minutes: float, distills: bool
    ) -> "Calibration":
        """Gather as much text as the time allows. The float model is in memory only meanwhile."""
        deadline = time.monotonic() + 60 * minutes
        sources, config = own_sources(saved, paths), saved.config
        for name in saved.weights:
            cast_checked(saved.weights[name], torch.float32, name)
        # Rounding holds about ten copies of the widest activations, in at most a third of the memory.
        room = free_memory(runtime.device) // (3 * 10 * 4 * max(config.intermediate_size, config.hidden_size))
        most_to_round = min(MAX_ROUNDING_TOKENS, max(room, MIN_TOKENS))
        if teacher := load_within_memory(saved, runtime):
            affordable = _tokens_per_second(teacher) * 60 * minutes / PASSES_PER_TOKEN
            useful = min(config.parameters() / PARAMETERS_PER_TOKEN, math.inf if distills else most_to_round)
            if affordable < MIN_TOKENS:
                needed = minutes * MIN_TOKENS / affordable
                log.warning(f"Calibrating this model here can take {needed:.1f} minutes. --minutes 0 only rounds.")
            tokens = int(max(MIN_TOKENS, min(affordable, useful)))
            log.info(f"Calibrating on {tokens:,} tokens. The model writes those that are general text.")
            text = mixed_text(teacher, sources, tokens)
        else:
            text = [each for source in sources for each in first_tokens(source, most_to_round // len(sources))]
            if num_tokens(text) < MIN_GIVEN_TOKENS:
                raise UserError(
                    "The model does not fit in memory here, so it cannot write text to calibrate on. "
                    "Give some with --calibration_path, or round without any: --minutes 0"
                )
            log.warning(
                "The model does not fit in memory here, so it is calibrated without general text or distilling."
            )
        rows = in_rows(first_tokens(split(text)[0], most_to_round), config.max_position_embeddings)
        return cls(saved, runtime, deadline, rows, with_targets(teacher, text) if teacher and distills else [])

    def quantized(self, types: Mapping[str, str]) -> SavedModel:
        """Return the model with blocks of these types."""
        release_memory(self.runtime.device)
        log.info(f"Rounding {len(types):,} matrices")
        blocks = round_model(self.saved, types, self.rows, self.runtime)
        if self.examples and (minutes := (self.deadline - time.monotonic()) / 60) > 0:
            blocks |= distill_scales(self.saved.with_blocks(blocks), self.examples, self.runtime, minutes)
        return self.saved.with_blocks(blocks)

    def importance_matrix(self) -> dict[str, Tensor]:
        return mean_squares(self.saved, self.rows, self.runtime)


@torch.no_grad()
def _tokens_per_second(model: LanguageModel) -> float:
    """Time a forward pass. The first one also proves the fast paths, so the second counts."""
    length, seconds = min(TIMED_TOKENS, model.context), 0.0
    rows = max(1, model.runtime.capabilities.micro_batch_tokens // (8 * length))
    ids = model.runtime.put(torch.arange(rows * length).view(rows, length) % len(model.tokenizer))
    for _ in range(2):
        started = time.perf_counter()
        model.backbone.logits(model.backbone(ids).hidden[0])
        model.runtime.synchronize()
        seconds = time.perf_counter() - started
    return ids.numel() / seconds
