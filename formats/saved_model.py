"""What every format is read into: a config, named tensors, a tokenizer and a history."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from ..base.errors import UserError
from ..base.wording import plural
from ..text.tokenizer import Tokenizer
from .adapter import Adapter, BaseModelRef, fingerprint, merge
from .blocks import BLOCK_SIZE, Blocks
from .config import TASK_NAMES, Config, Task
from .lineage import Lineage
from .rounding import round_to_nearest
from .weights import LazyWeights, Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedModel:
    """A model that has been found and checked, but whose weights are still on disk."""

    path: Path
    config: Config
    weights: Weights = field(repr=False)  # The adapter is not merged into these.
    tokenizer: Tokenizer
    lineage: Lineage
    base: BaseModelRef  # Says where `weights` come from.
    adapter: Adapter | None = None
    quantize: str | None = None  # With "int8" or "int4", loading holds the matrices in so many bits.
    # Some of `weights` in their quantized form, which is loaded and exported without being rounded again.
    blocks: Mapping[str, Blocks] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if len(self.tokenizer) > self.config.vocab_size:
            raise UserError(
                f"{self.path}: the tokenizer has {len(self.tokenizer):,} tokens, but the model has only "
                f"{self.config.vocab_size:,}. Use the tokenizer that the model was trained with."
            )

    def merged(self) -> "SavedModel":
        """Return the model with its adapter, if it has one, merged into the weights."""
        if not self.adapter:
            return self
        return replace(self, weights=merge(self.weights, self.adapter), adapter=None, blocks={})

    def with_blocks(self, blocks: Mapping[str, Blocks]) -> "SavedModel":
        """Return the model with these blocks in place of their weights."""
        weights = LazyWeights(
            self.weights, lambda name: blocks[name].dequantize() if name in blocks else self.weights[name]
        )
        return replace(self, weights=weights, blocks=blocks)

    def in_4_bits(self, names: Iterable[str] | None = None) -> "SavedModel":
        """Return the model with these matrices, or its linear layers, rounded to Q4_0. One that has blocks is kept."""
        if self.blocks:
            return self
        shapes = self.config.shapes()
        names = list(names or (f"model.{layer}.weight" for layer in self.config.structure.linear_layers))
        fitting = [name for name in names if shapes[name][-1] % BLOCK_SIZE == 0]
        if len(fitting) < len(names):
            count = plural(len(names) - len(fitting), "tensor")
            log.warning(f"{count} will have 8 bits, because 4 need a row length that is a multiple of {BLOCK_SIZE}.")
        rounded = self.with_blocks(LazyWeights(fitting, lambda name: round_to_nearest(self.weights[name])))
        return replace(rounded, base=replace(self.fingerprinted_base(), in_4_bits=True))

    def require(self, task: Task) -> "SavedModel":
        """Return the model. Raise `UserError` if its head is for a different task."""
        if self.config.task != task:
            needed = "a language or chat model" if task == "text" else TASK_NAMES[task]
            raise UserError(
                f"{self.path} is {TASK_NAMES[self.config.task]}, but {needed} is needed here. Choose another model."
            )
        return self

    def with_head(self, task: Task, head: Weights | None = None) -> "SavedModel":
        """Return the same backbone as a classifier. Its score head starts at zero unless `head` is given."""
        config = replace(self.config, task=task)
        head_weights = head or config.zero_score_head()
        backbone_names = [name for name in self.weights if name.startswith("model.")]

        def get_tensor(name: str) -> torch.Tensor:
            return head_weights[name] if name in head_weights else self.weights[name]

        return replace(self, config=config, weights=LazyWeights([*backbone_names, *head_weights], get_tensor))

    def fingerprinted_base(self) -> BaseModelRef:
        return replace(self.base, fingerprint=self.base.fingerprint or fingerprint(self.weights))
