"""Run a small model on the device, which reaches every fast path, and compare its results with the CPU's."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import ParamSpec

import torch
from torch import Tensor

from ....base.errors import UserError
from ....device.choice import HOST
from ....device.proof.trial import describe_error
from ....device.runtime import Runtime
from ....formats.adapter import BaseModelRef
from ....formats.config import ModelConfig
from ....formats.lineage import Lineage
from ....formats.saved_model import SavedModel
from ....model.batching.batch import Batch
from ....model.batching.shared_prefix import LabeledCompletion, next_token_group
from ....model.forward import completion_log_probs, forward_in_batches, labeled_states, next_token_loss
from ....model.inference.scheduler import Scheduler
from ....model.language_model import LanguageModel
from ....model.loading import load_frozen, load_saved
from ....model.lora import new_adapter
from ....model.transformer import new_model
from ....text.vocabulary import byte_tokenizer
from ....trainer.compiling import prove_compiling
from ....trainer.optimizer import Optimizer, OptimizerConfig

TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.08}  # These bound a relative error.
SHORT_ROW = 48
PROMPT_LENGTHS = (3, 17, 30)
DECODED_TOKENS = 4

Measure = Callable[[LanguageModel, Tensor], Tensor]  # It takes a model and a long row of token ids.
Faults = dict[str, str | None]  # What is wrong, by the name of the check. None means that it passed.
P = ParamSpec("P")


def attempt(check: Callable[P, str | None], *arguments: P.args, **named: P.kwargs) -> str | None:
    """Run a check, and return its fault, which may be that it raised an exception."""
    try:
        return check(*arguments, **named)
    except UserError as error:
        return str(error)
    except Exception as error:  # noqa: BLE001  A missing kernel or driver can raise anything, and is to be reported.
        return describe_error(error)


def run_checks(config: ModelConfig, runtime: Runtime, base_dtype: str | None = None) -> Faults:
    """Run every check. With `base_dtype`, the model is a LoRA adapter on a base that is stored in that type."""
    saved = small_model(config, runtime.dtype, bool(base_dtype))

    def load(on: Runtime) -> LanguageModel:
        return load_frozen(saved, on, base_dtype) if base_dtype else load_saved(saved, on, torch.float32)

    here, on_cpu = (cache(partial(load, on)) for on in (runtime, Runtime(HOST)))  # A failure to load is a fault too.

    def check(measure: Measure, plainly: Measure | None) -> str | None:
        error = _relative_error(measure(here(), ids), (plainly or measure)(on_cpu(), ids))
        return None if error <= TOLERANCE[runtime.dtype] else f"it is {error:.2%} away from the CPU's plain result"

    length = runtime.capabilities.max_masked_length + 64
    ids = torch.randint(len(saved.tokenizer), (length,), generator=torch.Generator().manual_seed(0))
    checks: dict[str, tuple[Measure, Measure | None]] = {
        "causality": (
            lambda model, ids: _states(model, ids[:SHORT_ROW])[:3],
            lambda model, ids: _states(model, ids[:3]),
        ),
        "packed isolation": (_last_document_in_rows, lambda model, ids: _states(model, ids[-20:]).repeat(2, 1)),
        "forward": (lambda model, ids: model.backbone.logits(_states(model, ids[:SHORT_ROW]).float()), None),
        "gradients": (lambda model, ids: _gradients(model, ids[:SHORT_ROW]), None),
        "long rows": (_gradients, None),
        "shared prompts": (partial(_reply_log_probs, shared=True), partial(_reply_log_probs, shared=False)),
        "sampling": (_decoded_logits, _undecoded_logits),
        "optimizer": (partial(_updates, name="adamw" if base_dtype else "muon"), None),  # It changes the weights.
    }
    return {name: attempt(check, *measures) for name, measures in checks.items()}


def small_model(config: ModelConfig, dtype: torch.dtype, with_adapter: bool = False) -> SavedModel:
    """Shrink all that does not choose a kernel. In half precision every expert is used, lest rounding choose others."""
    experts_per_token = config.num_experts_per_tok if dtype == torch.float32 else config.num_experts
    config = replace(
        config, hidden_size=64, num_hidden_layers=2, intermediate_size=128, num_experts_per_tok=experts_per_token
    )
    backbone = new_model(config, seed=0)
    weights = backbone.named_weights(backbone.state_dict())
    adapter = new_adapter(config, config.structure.linear_layers, rank=16, alpha=16, dropout=0, seed=0)
    generator = torch.Generator().manual_seed(0)
    for weight in (*weights.values(), *(b for _, b in adapter.matrices.values())):  # Each of them then matters.
        weight.add_(0.05 * torch.randn(weight.shape, generator=generator))
        weight.copy_(weight.to(dtype))  # Else the device and the CPU would round it to 4 bits differently.
    base = BaseModelRef("doctor")
    return SavedModel(Path(), config, weights, byte_tokenizer(), Lineage(), base, adapter if with_adapter else None)


def check_quantized(config: ModelConfig, runtime: Runtime, quantize: str) -> str | None:
    saved = replace(small_model(config, runtime.dtype), quantize=quantize)
    saved = saved.in_4_bits() if quantize == "int4" else saved  # Rounding to those is no fault of the device.
    ids = torch.arange(SHORT_ROW)
    expected = _decoded_logits(load_saved(replace(saved, quantize=None), Runtime(HOST)), ids)
    error = _relative_error(_decoded_logits(load_saved(saved, runtime), ids), expected)
    return None if error <= 0.1 else f"it is {error:.2%} away from the CPU's result in float32"


def check_compiling(config: ModelConfig, runtime: Runtime) -> str | None:
    model = load_saved(small_model(config, runtime.dtype), runtime, torch.float32)
    model.backbone.blocks[0].compile()
    with torch.compiler.set_stance("force_eager"):
        proof = prove_compiling(model, partial(_states, model, torch.arange(4 * SHORT_ROW)))
    return proof.reason if proof.is_fault else None


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.detach().float().cpu() - expected.detach()).norm() / expected.detach().norm())


def _states(model: LanguageModel, ids: Tensor, sequence_ids: Tensor | None = None) -> Tensor:
    sequences = torch.ones_like(ids) if sequence_ids is None else sequence_ids
    batch = Batch(ids[None], ids[None], sequences[None], sequence_ids is not None)
    with model.runtime.autocast():
        return labeled_states(model, batch.to(model.runtime)).hidden


def _last_document_in_rows(model: LanguageModel, ids: Tensor) -> Tensor:
    """Pack it into a short row and a long one, since their kernels differ."""
    rows = (ids[-SHORT_ROW:], ids)
    return torch.cat([_states(model, row, 1 + (torch.arange(len(row)) >= len(row) - 20).long())[-20:] for row in rows])


def _gradients(model: LanguageModel, ids: Tensor) -> Tensor:
    with model.runtime.autocast():
        loss = next_token_loss(model, _states(model, ids)[-SHORT_ROW:], model.runtime.put(ids[:SHORT_ROW]))
    weights = [weight for weight in model.backbone.parameters() if weight.requires_grad]
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, weights)])


def _reply_log_probs(model: LanguageModel, ids: Tensor, shared: bool) -> Tensor:
    """Return how much likelier each reply is than their mean, since most of a log-probability is the same for all."""
    prompt, replies = ids[:20].tolist(), [LabeledCompletion(part, part) for part in ids[20:52].view(8, 4).tolist()]
    groups = [next_token_group(prompt, some) for some in ([replies] if shared else [[reply] for reply in replies])]
    log_probs = forward_in_batches(model, groups, completion_log_probs)
    return log_probs - log_probs.mean()


def _decoded_logits(model: LanguageModel, ids: Tensor) -> Tensor:
    """Decode given tokens after prompts of several lengths, since rounding could change a sampled one."""
    runner, rows = Scheduler(model).runner, len(PROMPT_LENGTHS)
    runner.prefill(range(rows), [ids[:length].tolist() for length in PROMPT_LENGTHS], [0] * rows)
    steps = ([length + step for length in PROMPT_LENGTHS] for step in range(DECODED_TOKENS))
    return torch.cat([runner.decode(ids[positions].tolist(), positions)[:rows] for positions in steps])


def _undecoded_logits(model: LanguageModel, ids: Tensor) -> Tensor:
    positions = [length + step for step in range(DECODED_TOKENS) for length in PROMPT_LENGTHS]
    return model.backbone.logits(_states(model, ids[:SHORT_ROW])[positions])[:, : len(model.tokenizer)]


def _updates(model: LanguageModel, _: Tensor, name: str) -> Tensor:
    """Return what two steps with random gradients change."""
    optimizer = Optimizer(model, OptimizerConfig(name, learning_rate=0.01))
    weights, generator = list(optimizer.weights.values()), torch.Generator().manual_seed(0)
    before = torch.nn.utils.parameters_to_vector(weights)
    for _step in range(2):
        for weight in weights:
            weight.grad = optimizer.scaler.scale(model.runtime.put(torch.randn(weight.shape, generator=generator)))
        optimizer.clip_gradients()
        optimizer.step(0.01)
    return torch.nn.utils.parameters_to_vector(weights) - before
