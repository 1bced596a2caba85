"""Check that a device computes the right numbers, so that no run learns from wrong ones.

The checks use a small model with the run's own head size, vocabulary, precision and optimizer, because those decide
which kernels run.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch

from ..device.choice import HOST
from ..device.errors import UserError
from ..device.precision import dtype_name
from ..device.runtime import Runtime
from ..model.checks.probe import Probe
from ..model.config import ModelConfig
from ..model.io.folder import LanguageModel
from .optimizer import Optimizer, OptimizerConfig

MAX_HEAD_DIM = 256  # A model without attention has one head of its whole width.


class Finding(NamedTuple):
    check: str
    fault: str | None  # None if the check passed.


def require_sound(model: LanguageModel, optimizer: str, base_dtype: str | None) -> None:
    """Raise `UserError` if the device fails a check with this model's shapes."""
    runtime = model.runtime
    if model.lora:
        base_dtype = base_dtype or dtype_name(runtime.dtype)
    config = model.transformer.config
    if not isinstance(config, ModelConfig):  # It uses the same kernels as Kindling's transformer of these sizes.
        heads = (config.num_attention_heads, config.num_key_value_heads, min(config.head_dim, MAX_HEAD_DIM))
        config = ModelConfig(config.vocab_size, config.hidden_size, 1, *heads, config.intermediate_size)
    for check, fault in run_checks(config, runtime, optimizer, base_dtype):
        if fault:
            raise UserError(
                f"{runtime} fails the {check} check: {fault}. Training would learn from wrong numbers. "
                "Try --dtype float32 or a newer torch, and see `kindling doctor`."
            )


def run_checks(
    config: ModelConfig, runtime: Runtime, optimizer: str = "muon", base_dtype: str | None = None
) -> Iterator[Finding]:
    """Run every check. With `base_dtype`, the model is a LoRA adapter on a base that is stored in that type."""
    checks: dict[str, Callable[[Probe], str | None]] = {
        "causality": Probe.check_causality,
        "packed isolation": Probe.check_isolation,
        "forward": Probe.check_forward,
        "gradients": Probe.check_gradients,
        "long rows": Probe.check_long_rows,
        "shared prompts": Probe.check_shared_prompts,
        "sampling": Probe.check_sampling,
        "optimizer": partial(check_optimizer, name=optimizer),  # This comes last, since it changes the weights.
    }
    probe = cache(lambda: Probe(config, runtime, base_dtype))  # If building it fails, that is reported as a fault too.
    for name, check in checks.items():
        yield attempt(name, lambda: check(probe()))  # noqa: B023  It is called at once.


def attempt(name: str, check: Callable[[], str | None]) -> Finding:
    """Run a check, and report an exception as its fault."""
    try:
        return Finding(name, check())
    except Exception as error:  # noqa: BLE001  A missing kernel or driver can raise anything, and is to be reported.
        return Finding(name, f"it raised {type(error).__name__}: {str(error)[:300]}")


def check_optimizer(probe: Probe, name: str) -> str | None:
    """Take two steps with the same gradients on the device and in float32 on the CPU, and compare the changes."""
    changes = []
    for model in (probe.model, probe.build(Runtime(HOST))):
        optimizer = Optimizer(model, OptimizerConfig(name, learning_rate=0.01))
        before = [weight.detach().clone() for weight in optimizer.weights.values()]
        generator = torch.Generator().manual_seed(0)
        for _ in range(2):
            for weight in optimizer.weights.values():
                gradient = model.runtime.put(torch.randn(weight.shape, generator=generator))
                weight.grad = optimizer.scaler.scale(gradient)
            optimizer.clip_gradients()
            optimizer.step(0.01)
        changes.append([new - old for new, old in zip(optimizer.weights.values(), before, strict=True)])
    for weight_name, found, expected in zip(probe.trained, *changes, strict=True):
        if fault := probe.compare(f"{name}'s update of {weight_name}", found, expected):
            return fault
    return None
