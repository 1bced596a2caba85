"""Take a few real steps of every algorithm with a tiny model, on the device and on the CPU, and resume a run."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, replace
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
from ....trainer.algorithms.pretrain import PRETRAIN, Pretraining
from ....trainer.run.logs import METRICS, read_log
from ....trainer.train import train
from ...cli.commands import find_command
from ...cli.console import quietly
from .checks import TOLERANCE, Faults, attempt

STEPS = 6
# float16 skips its first steps, while it looks for a loss scale.
LOSS_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.2, torch.float16: 0.5}
FLAGS = {"max_steps": STEPS, "batch_size": 4, "val_fraction": 0, "log_interval": 1, "use_compile": False}
SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 400, "max_seq_len": 64}
SAMPLING = {"max_gen_len": 12, "num_generations": 4, "max_steps": 2}
LEARNING_STAGES = ("pretrain", "sft", "lora", "reward", "distill", "dpo", "prm")
SAMPLING_STAGES = ("grpo", "ppo", "agent")
OWN_DATA = {"pretrain": "text", "prm": "steps"}  # The other stages read the pairs.
OWN_FLAGS: dict[str, dict[str, Any]] = {"pretrain": SHAPE, "dpo": {"learning_rate": 1e-3}}
# Any reward that tells random replies apart will do.
REWARD_FILE = "def spaces(reply):\n    return reply.count(' ')\n"

Log = list[dict[str, float]]  # A run's metrics at each step.


def rehearse(runtime: Runtime, folder: Path) -> Faults:
    """Check every stage. Each starts from the CPU's result of the one before, so that one fault hides no other."""
    write_data(folder)
    rehearsal = Rehearsal(runtime, folder)
    checks = dict.fromkeys(LEARNING_STAGES, rehearsal.learns) | dict.fromkeys(SAMPLING_STAGES, rehearsal.samples)
    with quietly():
        faults = {name: attempt(check, find_command(name)[1]) for name, check in checks.items()}
        return faults | {"resume": attempt(rehearsal.resumes)}


@dataclass(frozen=True)
class Rehearsal:
    """Each check returns what is wrong, or None."""

    runtime: Runtime
    folder: Path

    def learns(self, stage: Stage[Any, Any]) -> str | None:
        found = expected = self._run(stage, Runtime(HOST))
        if (self.runtime.device, self.runtime.dtype) != (HOST, torch.float32):
            found = self._run(stage, self.runtime, save_weight=f"{stage.name}_here")
        if found[-1]["loss"] >= found[0]["loss"]:
            return f"the loss did not fall: {found[0]['loss']:.3f}, then {found[-1]['loss']:.3f}"
        return _difference(found, expected, LOSS_TOLERANCE[self.runtime.dtype], "the CPU's")

    def samples(self, stage: Stage[Any, Any]) -> str | None:
        """Rounding changes what is sampled, so no other run can be compared with this one."""
        first = self._run(stage, self.runtime, **SAMPLING, reward=(f"{self.folder / 'reward.py'}:spaces",))[0]
        agree = abs(first.get("kl", math.inf)) <= TOLERANCE[self.runtime.dtype]
        return None if agree else "training and sampling disagree about the first episodes"

    def resumes(self) -> str | None:
        whole = self._run(PRETRAIN, self.runtime, save_weight="whole")
        with suppress(StepFailed):
            self._run(replace(PRETRAIN, algorithm=_StopsHalfway), self.runtime, save_weight="broken", from_resume=True)
        resumed = self._run(PRETRAIN, self.runtime, save_weight="broken", from_resume=True)
        return _difference(resumed, whole, TOLERANCE[self.runtime.dtype] / 4, "an unbroken run's")

    def _run(self, stage: Stage[Any, Any], on: Runtime, **flags: Any) -> Log:
        data = self.folder / f"{OWN_DATA.get(stage.name, 'pairs')}.jsonl"
        flags |= {"data_path": (str(data),), "save_dir": str(self.folder)}
        flags |= {"device": str(on.device), "dtype": dtype_name(on.dtype)}
        settings = stage.settings.from_flat(FLAGS | OWN_FLAGS.get(stage.name, {}) | flags)
        train(stage, settings)
        return read_log(settings.output.folder / METRICS)


def _difference(found: Log, expected: Log, tolerance: float, whose: str) -> str | None:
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
