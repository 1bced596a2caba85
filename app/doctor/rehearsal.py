"""A few real steps of every algorithm on a tiny model, on the device and on the CPU; and a run that is resumed."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch

from ...dataset.starter import judgements
from ...dataset.starter.stories import story
from ...device.choice import HOST
from ...device.precision import dtype_name
from ...device.runtime import Runtime
from ...eval.self_test import TOLERANCE, Finding, attempt
from ...model.folder import LanguageModel
from ...model.tokenizer import Tokenizer
from ...trainer.agent import AGENT
from ...trainer.algorithm import Stage, Step, StepFailed
from ...trainer.distillation import DISTILL
from ...trainer.dpo import DPO
from ...trainer.grpo import GRPO
from ...trainer.lora import LORA
from ...trainer.next_token import NextToken
from ...trainer.ppo import PPO
from ...trainer.pretrain import PRETRAIN, PretrainSettings, prepare
from ...trainer.prm import PRM
from ...trainer.reward import REWARD
from ...trainer.run_folder import METRICS
from ...trainer.sft import SFT
from ...trainer.train import train

STEPS = 6
SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 400, "max_seq_len": 64}
SAMPLING = {"max_gen_len": 12, "num_generations": 4, "max_steps": 2}
# Any reward that tells random replies apart will do.
REWARD_FILE = "def spaces(reply):\n    return reply.count(' ')\n"


def rehearse(runtime: Runtime, folder: Path) -> list[Finding]:
    """Each stage starts from what the CPU made of the one before, so that one fault does not hide the rest."""
    files, host = _write_data(folder), Runtime(HOST)
    sampling = SAMPLING | {"reward": (f"{folder / 'reward.py'}:spaces",)}
    stages: list[tuple[Stage[Any], str, dict[str, Any]]] = [
        (PRETRAIN, "text", SHAPE),
        (SFT, "pairs", {}),
        (LORA, "pairs", {}),
        (DPO, "pairs", {"learning_rate": 1e-3}),
        (REWARD, "pairs", {}),
        (PRM, "steps", {}),
        (DISTILL, "pairs", {}),
        *((stage, "pairs", sampling) for stage in (GRPO, PPO, AGENT)),
    ]

    def run(stage: Stage[Any], data: str, flags: dict[str, Any], on: Runtime, **more: Any) -> list[dict[str, float]]:
        given: dict[str, Any] = {
            "data_path": (files[data],),
            "save_dir": str(folder),
            "device": str(on.device),
            "dtype": dtype_name(on.dtype),
        }
        given |= {"max_steps": STEPS, "batch_size": 4, "val_fraction": 0, "log_interval": 1, "use_compile": False}
        settings = stage.settings(**given | flags | more)
        train(stage, settings)
        return [json.loads(line) for line in (settings.folder / METRICS).read_text(encoding="utf-8").splitlines()]

    def compare(stage: Stage[Any], data: str, flags: dict[str, Any]) -> str | None:
        right = run(stage, data, flags, host)
        found = (
            right
            if (runtime.device, runtime.dtype) == (HOST, host.dtype)
            else run(stage, data, flags, runtime, save_weight=f"{stage.name}_here")
        )
        if "train_reward" in found[0]:  # Rounding changes what is sampled, so these runs cannot be compared.
            return (
                "training and sampling disagree about the first episodes"
                if abs(found[0]["kl"]) > TOLERANCE[runtime.dtype]
                else None
            )
        if found[-1]["loss"] >= found[0]["loss"]:
            return f"the loss did not fall: {found[0]['loss']:.3f}, then {found[-1]['loss']:.3f}"
        # float16 skips its first steps, while it looks for a loss scale.
        return _difference(
            found,
            right,
            0.5 if runtime.dtype == torch.float16 else 10 * TOLERANCE[runtime.dtype] ** 1.5 + 0.01,
            "the CPU's",
        )

    def resume() -> str | None:
        whole = run(PRETRAIN, "text", SHAPE, runtime, save_weight="whole")
        with suppress(StepFailed):
            run(replace(PRETRAIN, prepare=_stopping_halfway), "text", SHAPE, runtime, save_weight="broken")
        return _difference(
            run(PRETRAIN, "text", SHAPE, runtime, save_weight="broken", from_resume=True),
            whole,
            TOLERANCE[runtime.dtype] / 4,
            "an unbroken run's",
        )

    with _quietly():
        return [*(attempt(job[0].name, partial(compare, *job)) for job in stages), attempt("resume", resume)]


def _difference(
    found: list[dict[str, float]], right: list[dict[str, float]], tolerance: float, whose: str
) -> str | None:
    for one, other in zip(found, right, strict=True):
        if abs(one["loss"] - other["loss"]) > tolerance * max(1, other["loss"]):
            return f"the loss at step {one['step']} is {one['loss']:.4f}, and {whose} is {other['loss']:.4f}"
    return None


def _stopping_halfway(settings: PretrainSettings, tokenizer: Tokenizer) -> NextToken:
    class Stopping(NextToken):
        def updates(self, model: LanguageModel, step: Step) -> Iterator[list[int]]:
            if step.number == STEPS // 2:
                raise StepFailed
            yield step.rows

    return Stopping(prepare(settings, tokenizer).corpus, settings)


def _write_data(folder: Path) -> dict[str, str]:
    """Four records are a whole step, so the loss is of the same ones each time and has to fall."""
    rng = Random(0)
    rows: dict[str, list[Any]] = {
        "text": [{"text": story(rng)} for _ in range(4)],
        "pairs": [pair | {"response": pair["chosen"]} for pair in (judgements.pair(rng) for _ in range(4))],
        "steps": [judgements.solution(rng) for _ in range(4)],
    }
    for name, records in rows.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)), encoding="utf-8")
    (folder / "reward.py").write_text(REWARD_FILE, encoding="utf-8")
    return {name: str(folder / f"{name}.jsonl") for name in rows}


@contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
