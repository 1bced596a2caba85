"""What training, scoring and generation may ask of a network. Code outside `model/` uses only this interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..device.kernels.cross_entropy import vocabulary_logits
from ..device.kernels.packed import Attend
from ..device.kernels.quantized.weight import QuantizedWeight
from ..device.runtime import Runtime
from ..formats.config import Config
from ..formats.weights import Weights, reading_in_bulk, stored_tensors
from .batching.batch import DeviceBatch
from .kv_cache import Cache

# A matrix is a weight matrix inside a block. The LM head counts as an embedding. Norms and biases are "other".
ParameterKind = Literal["matrix", "embedding", "router", "other"]


class Output(NamedTuple):
    hidden: Tensor  # [rows, length, width]
    routing: Tensor | None  # The routers' probabilities in a mixture of experts: [layers, rows, length, experts].


class Backbone(nn.Module, ABC):
    """A causal language model, or a classifier on top of one."""

    config: Config
    score: nn.Linear | None  # A classifier's head.
    gradient_checkpointing = False  # Keep only each block's input, and run the block again in the backward pass.
    fused_layers: ClassVar[Sequence[Sequence[str]]] = ()  # Layers with one input, which may share one product.
    can_capture = False  # Whether a step reads no value back from the device, so that a CUDA graph can hold it.

    @abstractmethod
    def forward(
        self, ids: Tensor, attend: Attend | Sequence[Attend] | None = None, positions: Tensor | None = None
    ) -> Output:
        """Return the last hidden states for the input ids [rows, length].

        `attend` decides which tokens see which, and is causal within each row by default. A KV cache passes one for
        each layer. `positions` are the position ids, which count from 0 in each row by default.
        """

    def use_stock_attention(self, runtime: Runtime, length: int = 1) -> None:
        """Prepare to run on this device. It matters to a network that has attention code of its own."""

    def run_batch(self, batch: DeviceBatch, runtime: Runtime) -> Output:
        """Return the hidden states of a batch, in which each sequence gives the result that it would give alone.

        Without position ids, positions run on from one sequence to the next in a row. RoPE sees only distances, so
        that changes nothing.
        """
        output: Output = self(batch.input_ids, batch.layout(), batch.position_ids)
        return output

    @property
    @abstractmethod
    def head(self) -> Tensor:
        """The output matrix [vocabulary, width]. The caller applies it, since few positions need logits."""

    @property
    def has_linear_head(self) -> bool:
        """Whether the logits are just hidden @ head.T. If they are not, only `logits` gives them."""
        return True

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the next token's logits in float32."""
        return vocabulary_logits(hidden, self.head)

    def logits_from(self, product: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Return the logits, with `product` in place of the multiplication by the head."""
        return product(hidden)

    def scores(self, hidden: Tensor) -> Tensor:
        """Return a classifier's output: a reward, or the log-odds that a step is correct.

        It is computed in float32, since half precision would round close scores together.
        """
        assert self.score
        with torch.amp.autocast(hidden.device.type, enabled=False):
            logits = F.linear(hidden.float(), *(weight.float() for weight in self.score.parameters()))
        return logits[..., 0] if self.config.task == "reward" else logits[..., 1] - logits[..., 0]

    @property
    def decoder(self) -> nn.Module:
        """The module that holds the embeddings and the blocks. An adapter names its layers from here."""
        return self

    @property
    @abstractmethod
    def blocks(self) -> nn.ModuleList:
        """The repeated layers, which are the units that are compiled and sharded."""

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype:
        """The type of the residual stream. Under LoRA, the frozen matrices may be stored in a narrower one."""

    @abstractmethod
    def new_cache(self, device: torch.device, dtype: torch.dtype) -> Cache:
        """Return an empty KV cache for generation."""

    @abstractmethod
    def parameter_kind(self, name: str) -> ParameterKind:
        """Return what a parameter is for, which decides its optimizer and its weight decay."""

    def autocast_weights(self) -> list[Tensor]:
        """Return the blocks' weights that are used only in products, so that autocast casts them every time."""
        return [weight for name, weight in self.named_parameters() if self.parameter_kind(name) == "matrix"]

    def named_weights(self, state: Weights) -> Weights:
        """Return views of a state dict's tensors, by the names that a `SavedModel` has for them."""
        return state

    def stored_names(self, kind: ParameterKind) -> list[str]:
        """Return the names that a `SavedModel` has for the parameters of this kind."""
        named = self.named_parameters()
        return list(self.named_weights({name: each for name, each in named if self.parameter_kind(name) == kind}))

    @reading_in_bulk()
    def fill(self, weights: Weights, device: torch.device) -> Self:
        """Allocate the parameters of a meta model and copy `weights` in. Each keeps its dtype, and ties are kept."""
        for name, tensor in stored_tensors(self):
            value = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)  # `empty_like` would import SymPy.
            for stored_name, view in self.named_weights({name: value}).items():
                view.copy_(weights[stored_name].detach())
            torch.utils.swap_tensors(tensor, nn.Parameter(value) if isinstance(tensor, nn.Parameter) else value)
        return self.to(device)

    def tensors(self) -> set[Tensor | QuantizedWeight]:
        """Return the parameters, and the frozen and quantized weights that layers hold in their place."""
        attributes = (value for module in self.modules() for value in vars(module).values())
        return {*self.parameters(), *(value for value in attributes if isinstance(value, Tensor | QuantizedWeight))}

    def describe_training(self) -> str | None:
        """Say how batches are laid out and scored, where that had to be measured."""
        return None


def score_head(config: Config) -> nn.Linear | None:
    """Return a classifier's head in the shape that transformers gives it, or None for a language model."""
    per_step = config.task == "steps"
    return None if config.task == "text" else nn.Linear(config.hidden_size, 2 if per_step else 1, bias=per_step)
