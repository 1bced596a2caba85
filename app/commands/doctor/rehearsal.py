"""Take a few real steps of every algorithm with a tiny model, on the device and on the CPU, and resume a run."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch

from ....dataset.starter import judgements
from ....dataset.starter.stories import story
from ....device.choice import HOST
from ....device.precision import dtype_name
from ....device.runtime import Runtime
from ....trainer.algorithm import Stage, Step, StepData, StepFailed
from ....trainer.algorithms.agent import AGENT
from ....trainer.algorithms.distillation import DISTILL
from ....trainer.algorithms.dpo import DPO
from ....trainer.algorithms.grpo import GRPO
from ....trainer.algorithms.lora import LORA
from ....trainer.algorithms.ppo import PPO
from ....trainer.algorithms.pretrain import PRETRAIN, Pretraining
from ....trainer.algorithms.prm import PRM
from ....trainer.algorithms.reward import REWARD
from ....trainer.algorithms.sft import SFT
from ....trainer.run.logs import METRICS, read_log
from ....trainer.train import train
from ...cli.console import quietly
from .checks import TOLERANCE, Finding, attempt

STEPS = 6
# float16 skips its first steps, while it looks for a loss scale.
LOSS_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.2, torch.float16: 0.5}
SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 400, "max_seq_len": 64}
SAMPLING = {"max_gen_len": 12, "num_generations": 4, "max_steps": 2}
# Any reward that tells random replies apart will do.
REWARD_FILE = "def spaces(reply):\n    return reply.count(' ')\n"


def rehearse(runtime: Runtime, folder: Path) -> list[Finding]:
    """Check every stage. Each starts from the CPU's result of the one before, so that one fault hides no other."""
    write_data(folder)
    rehearsal = Rehearsal(runtime, folder)
    sampling = SAMPLING | {"reward": (f"{folder / 'reward.py'}:spaces",)}
    checks: list[tuple[Stage[Any, Any], Callable[[Stage[Any, Any]], str | None]]] = [
        (PRETRAIN, partial(rehearsal.learns, data="text", flags=SHAPE)),
        *((stage, partial(rehearsal.learns, data="pairs", flags={})) for stage in (SFT, LORA, REWARD, DISTILL)),
        (DPO, partial(rehearsal.learns, data="pairs", flags={"learning_rate": 1e-3})),
        (PRM, partial(rehearsal.learns, data="steps", flags={})),
        *((stage, partial(rehearsal.samples, flags=sampling)) for stage in (GRPO, PPO, AGENT)),
    ]
    with quietly():
        findings = [attempt(stage.name, partial(check, stage)) for stage, check in checks]
        return [*findings, attempt("resume", rehearsal.resumes)]


@dataclass(frozen=True)
class Rehearsal:
    """Each check returns what is wrong, or None."""

    runtime: Runtime
    folder: Path

    def learns(self, stage: Stage[Any, Any], data: str, flags: dict[str, Any]) -> str | None:
        found = expected = self._run(stage, data, flags, Runtime(HOST))
        if (self.runtime.device, self.runtime.dtype) != (HOST, torch.float32):
            found = self._run(stage, data, flags | {"save_weight": f"{stage.name}_here"}, self.runtime)
        if found[-1]["loss"] >= found[0]["loss"]:
            return f"the loss did not fall: {found[0]['loss']:.3f}, then {found[-1]['loss']:.3f}"
        return _difference(found, expected, LOSS_TOLERANCE[self.runtime.dtype], "the CPU's")

    def samples(self, stage: Stage[Any, Any], flags: dict[str, Any]) -> str | None:
        """Rounding changes what is sampled, so no other run can be compared with this one."""
        first = self._run(stage, "pairs", flags, self.runtime)[0]
        agree = abs(first.get("kl", math.inf)) <= TOLERANCE[self.runtime.dtype]
        return None if agree else "training and sampling disagree about the first episodes"

    def resumes(self) -> str | None:
        whole = self._run(PRETRAIN, "text", SHAPE | {"save_weight": "whole"}, self.runtime)
        broken = SHAPE | {"save_weight": "broken", "from_resume": True}
        with suppress(StepFailed):
            self._run(replace(PRETRAIN, algorithm=_StopsHalfway), "text", broken, self.runtime)
        resumed = self._run(PRETRAIN, "text", broken, self.runtime)
        return _difference(resumed, whole, TOLERANCE[self.runtime.dtype] / 4, "an unbroken run's")

    def _run(self, stage: Stage[Any, Any], data: str, flags: dict[str, Any], on: Runtime) -> list[dict[str, float]]:
        paths = {"data_path": (str(self.folder / f"{data}.jsonl"),), "save_dir": str(self.folder)}
        defaults = {"max_steps": STEPS, "batch_size": 4, "val_fraction": 0, "log_interval": 1, "use_compile": False}
        settings = stage.settings.from_flat(
            paths | defaults | flags | {"device": str(on.device), "dtype": dtype_name(on.dtype)}
        )
        train(stage, settings)
        return read_log(settings.output.folder / METRICS)


def _difference(
    found: list[dict[str, float]], expected: list[dict[str, float]], tolerance: float, whose: str
) -> str | None:
    for one, other in zip(found, expected, strict=True):
        if abs(one["loss"] - other["loss"]) > tolerance * max(1, other["loss"]):
            return f"the loss at step {one['step']} is {one['loss']:.4f}, and {whose} is {other['loss']:.4f}"
    return None


class _StopsHalfway(Pretraining):
    def prepare_step(self, step: Step) -> StepData[int]:
        if step.number == STEPS // 2:
            raise StepFailed
        return super().prepare_step(step)


def write_data(folder: Path) -> None:
    """Write four records of each kind. Every step then trains on the same ones, so the loss has to fall."""
    rng = Random(0)
    rows: dict[str, list[Any]] = {
        "text": [{"text": story(rng)} for _ in range(4)],
        "pairs": [pair | {"response": pair["chosen"]} for pair in (judgements.pair(rng) for _ in range(4))],
        "steps": [judgements.solution(rng) for _ in range(4)],
    }
    for name, records in rows.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)), encoding="utf-8")
    (folder / "reward.py").write_text(REWARD_FILE, encoding="utf-8")
