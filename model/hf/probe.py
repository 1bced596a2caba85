"""Measure which fast paths give a model's plain result, by running each on a few tokens.

The plain result is transformers' own, for one sequence in a row. Nothing here knows a family by name, so one that
Kindling has never met is slow at worst.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ...base.errors import UserError
from ...device.kernels.grouped import grouped_product_works
from ...device.kernels.packed import Attend, attend_in_window
from ...device.memory import is_out_of_memory
from ...device.proof.fast_path import ledger
from ...device.proof.ledger import Proof
from ...device.proof.trial import describe_error
from ...device.runtime import Runtime
from ..batching.shared_prefix import LabeledCompletion, PrefixGroup, pack_groups
from ..language_model import LanguageModel
from ..runner import ModelRunner
from .attention import IMPLEMENTATION, AttentionLayer, UnsupportedAttention
from .backbone import HfBackbone
from .runner import RecurrentState, fastest_runner

LENGTH = 12
PREFIX_LEN = 7
LONG_ROW = 1024
SMALL_WINDOW = 4
WINDOW_ATTRIBUTES = ("sliding_window", "attention_chunk_size")  # transformers' masks are made from these.
# The largest relative error of any position. A wrong mask, position or state gives errors near 1.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
LEAK_TOLERANCE = 0.01  # As a share of TOLERANCE, for two passes that differ only in tokens that must not matter.


class Probe:
    """Two sequences begin with the same PREFIX_LEN tokens, and a third is unrelated to them."""

    def __init__(self, model: LanguageModel) -> None:
        assert isinstance(model.backbone, HfBackbone)
        self.backbone = model.backbone
        self.runtime = Runtime(model.runtime.device, self.backbone.dtype)  # In training, that is float32.
        self.own_runtime = model.runtime
        self.model = model
        self.tolerance = TOLERANCE[self.backbone.dtype]
        ids = torch.randint(len(model.tokenizer), (3, LENGTH), generator=torch.Generator().manual_seed(0))
        ids[1, :PREFIX_LEN] = ids[0, :PREFIX_LEN]
        self.sequences: list[list[int]] = ids.tolist()
        self.ids = self.runtime.put(ids)

    def measure(self) -> None:
        backbone = self.backbone
        fast = backbone.fast
        if backbone.config.task == "text":
            fast.logit_scale = backbone.output_head.measure_scale(backbone.dtype)
        self.plain = backbone(self.ids).hidden
        self._require_causal()
        if backbone.config.num_experts and not self._passes("its grouped experts", self._experts_agree):
            backbone.hf_config._experts_implementation = "eager"
        fast.position_ids = True
        fast.position_ids = self._passes("position ids", self._positions_agree)
        if self._passes("Kindling's attention", self._attention_agrees):
            fast.packing = not fast.has_state and self._passes("packing", self._packing_agrees)
        else:
            fast.attention_layers = ()
            backbone.use_stock_attention(self.own_runtime, LONG_ROW)
        if backbone.config.task != "text":
            return
        # With LongRoPE, one long sequence would change the rotation of the others in its batch.
        fast.batched_decoding = bool(fast.attention_layers) and not backbone.config.short_rope_limit
        fast.batched_decoding = fast.batched_decoding and self._passes("batched decoding", self._decoding_agrees)
        if not fast.batched_decoding:
            fast.cached_decoding = True
            fast.cached_decoding = self._passes("its cache", self._decoding_agrees)

    def _passes(self, path: str, check: Callable[[], bool]) -> bool:
        """Run a check. Code that was not written for a fast path may raise anything, which is shown."""
        try:
            return check()
        except UnsupportedAttention:
            return False
        except Exception as error:
            if isinstance(error, UserError) or (isinstance(error, RuntimeError) and is_out_of_memory(error)):
                raise
            ledger(self.runtime.device).report(
                Proof(path, self.backbone.config.model_type, "raised", describe_error(error))
            )
            return False

    def _require_causal(self) -> None:
        family = self.backbone.config.model_type
        if not self.plain.isfinite().all():
            raise UserError(f"This {family} model gives values that are not finite, so its weights are damaged.")
        if _error(self.plain[1, :PREFIX_LEN], self.plain[0, :PREFIX_LEN]) > self.tolerance:
            raise UserError(
                f"In this {family} model a token sees later ones, so it is an encoder and cannot write text. "
                "Choose a causal language model."
            )

    def _experts_agree(self) -> bool:
        """Quantized experts are multiplied one at a time."""
        backbone, config = self.backbone, self.backbone.config
        sizes = (config.hidden_size, config.intermediate_size)
        dtype = min((weight.dtype for weight in backbone.blocks.parameters()), key=lambda dtype: dtype.itemsize)
        if self.model.quantize or not grouped_product_works(self.runtime.device, dtype, *sizes):
            return False
        backbone.hf_config._experts_implementation = backbone.stock_experts
        grouped = backbone(self.ids).hidden
        if _error(grouped, self.plain) > TOLERANCE[dtype]:
            return False
        self.plain = grouped  # Experts in half precision round by more than the other checks allow.
        return True

    def _positions_agree(self) -> bool:
        positions = self.runtime.put(torch.arange(LENGTH).expand_as(self.ids))
        return _error(self.backbone(self.ids, None, positions).hidden, self.plain) <= self.tolerance

    def _attention_agrees(self) -> bool:
        """Compare Kindling's attention with the model's own, and record its layers.

        A real window is longer than these sequences, so the two are also compared with every window made small.
        """
        backbone = self.backbone
        with _small_windows(backbone) as has_windows:
            windowed = backbone(self.ids).hidden if has_windows else None
            backbone.hf_config._attn_implementation = IMPLEMENTATION
            if windowed is not None and _error(backbone(self.ids).hidden, windowed) > self.tolerance:
                return False
        layers = []

        def record(module: nn.Module, window: int | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            layers.append(AttentionLayer(module, key.size(1), key.size(2), window))
            return attend_in_window(query, key, value, len(self.ids), window)

        def choose_attend(module: nn.Module, window: int | None) -> Attend:
            return partial(record, module, window)

        state = RecurrentState(config=backbone.hf_config)
        hidden, _ = backbone.decode(self.ids, None, state, use_cache=True, choose_attend=choose_attend)
        backbone.fast.attention_layers = layers
        backbone.fast.has_state = bool(state.tensors())
        return bool(layers) and _error(hidden, self.plain) <= self.tolerance

    def _packing_agrees(self) -> bool:
        """Put another sequence, the prefix and its two completions in one row. Then change that other sequence."""
        first, second, other = self.sequences
        self.backbone.fast.packing = True
        results = []
        for neighbor in (other * 2, other[::-1] * 2):  # The longer group is placed first.
            completions = [LabeledCompletion(ids[PREFIX_LEN:], ids[PREFIX_LEN:]) for ids in (first, second)]
            groups = [PrefixGroup(neighbor, []), PrefixGroup(first[:PREFIX_LEN], completions)]
            hidden = self.backbone.run_batch(pack_groups(groups).to(self.runtime), self.runtime).hidden
            results.append(hidden[0, len(neighbor) :])
        expected = torch.cat([self.plain[0], self.plain[1, PREFIX_LEN:]])
        is_isolated = _error(results[1], results[0]) <= LEAK_TOLERANCE * self.tolerance
        return is_isolated and _error(results[0], expected) <= self.tolerance

    def _decoding_agrees(self) -> bool:
        """Read two prompts of different lengths, each in two chunks, and then decode two tokens of both."""
        runner = fastest_runner(self.backbone.fast)(self.backbone, self.runtime, len(self.model.tokenizer))
        sequences = [self.sequences[0], self.sequences[2][:-1]]
        runner.prefill([0, 1], [ids[:PREFIX_LEN] for ids in sequences], [0, 0])
        runner.prefill([0, 1], [ids[PREFIX_LEN:-2] for ids in sequences], [PREFIX_LEN] * 2)
        for offset in (-2, -1):
            logits = runner.decode([ids[offset] for ids in sequences], [len(ids) + offset for ids in sequences])
        expected = self.backbone.logits(torch.stack([self.plain[0, -1], self.plain[2, -2]]))[:, : logits.size(1)]
        found, expected = (each - each.mean(dim=-1, keepdim=True) for each in (logits, expected))
        return _error(found, expected) <= self.tolerance


@torch.no_grad()
def measure_fast_paths(model: LanguageModel) -> type[ModelRunner]:
    """Set the backbone's `FastPaths`, and return the runner to decode with."""
    with torch.amp.autocast(model.runtime.device.type, enabled=False):
        try:
            probe = Probe(model)
            probe.measure()
        except UserError:
            raise
        except (TypeError, AttributeError, ValueError, NotImplementedError) as error:
            family = model.backbone.config.model_type
            raise UserError(
                f"This {family} model does not run as a plain causal language model: {error!r}. Choose another one."
            ) from None
    return fastest_runner(probe.backbone.fast)


@contextmanager
def _small_windows(backbone: HfBackbone) -> Iterator[bool]:
    """Shrink every attention window for a while. Yield whether there is any."""
    owners = (backbone.hf_config, *backbone.modules())
    sizes = [(owner, name, vars(owner).get(name)) for owner in owners for name in WINDOW_ATTRIBUTES]
    sizes = [(owner, name, size) for owner, name, size in sizes if size]
    try:
        for owner, name, _ in sizes:
            setattr(owner, name, SMALL_WINDOW)
        yield bool(sizes)
    finally:
        for owner, name, size in sizes:
            setattr(owner, name, size)


def _error(found: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of any position. NaN counts as infinite."""
    errors = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    return float(errors.nan_to_num(nan=torch.inf).max())
