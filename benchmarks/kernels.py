"""Count the kernels, host waits and distinct shapes in a training step and in a decoded token."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

from ..app.cli.console import quietly
from ..dataset.starter.stories import story
from ..device.distributed.world import SINGLE_PROCESS
from ..device.runtime import Runtime
from ..formats.config import ModelConfig
from ..formats.run import TrainerState
from ..model.inference.sampling import Sampling
from ..model.inference.scheduler import Scheduler
from ..model.language_model import LanguageModel
from ..model.transformer import new_model
from ..text.vocabulary import byte_tokenizer
from ..trainer.algorithms.sft import SFT, NextTokenPrediction, SftSettings
from ..trainer.data import DataSource, PackedData
from ..trainer.loop import Loop
from ..trainer.optimizer import Optimizer
from ..trainer.planning.plan import make_plan
from ..trainer.planning.presets import PRESETS
from .kernel_counter import KernelCounter
from .report import Report
from .settings import BenchSettings

PRESET = "26m"
SEQ_LEN = 1024
BATCH_SIZE = 8
ACCUMULATION_STEPS = 2


def bench_kernels(settings: BenchSettings) -> Report:
    config = PRESETS[PRESET]
    runtime = settings.hardware.runtime(config.hidden_size)
    batch_size = BATCH_SIZE if runtime.is_accelerator else 1
    counts = count_training(config, runtime, batch_size, SEQ_LEN) | count_decoding(config, settings.hardware.runtime())
    rows = [
        {"work": work, "kernels": counter.kernels.total(), "waits": counter.waits, "shapes": len(counter.shapes)}
        for work, counter in counts.items()
    ]
    setup = (
        f"On {runtime}: --preset {PRESET}, uncompiled.\n"
        f"A step is {ACCUMULATION_STEPS} forward and backward passes of {batch_size} x {SEQ_LEN} tokens, and the "
        "optimizer.\nKernels are calls of torch operators, waits are the times that the host stops for the device, "
        "and shapes are distinct kernels by input size."
    )
    verdict = (
        f"kernels: {counts['forward and backward'].kernels.total():,} in a pass of --preset {PRESET}, and "
        f"{counts['decoded token, sampled'].kernels.total():,} for a decoded token; "
        f"waits for the device in a step: {counts['whole step'].waits}"
    )
    return Report(
        setup, rows, {f"kernels, {work}": counter.kernels.total() for work, counter in counts.items()}, verdict
    )


def count_training(config: ModelConfig, runtime: Runtime, batch_size: int, seq_len: int) -> dict[str, KernelCounter]:
    """Count the work of the real training loop, on text and on packed conversations."""
    model = _new_model(config, runtime)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, quietly():
        text = _make_loop(model, "pretrain", batch_size, seq_len, Path(folder))
        chats = _make_loop(model, "sft", batch_size, seq_len, Path(folder))
        for loop in (text, chats):  # The first pass proves its fast paths, and the first update creates state.
            _count_pass(loop, batch_size=1)
        _update(text)
        counts = {"whole step": _count(runtime, lambda: text.step(learning_rate=1e-4))}
        for work, loop in {"forward and backward": text, "forward and backward, packed chats": chats}.items():
            model.backbone.zero_grad()
            counts[work] = _count_pass(loop, batch_size)
        counts["optimizer"] = _count(runtime, lambda: _update(text))
    return counts


def count_decoding(config: ModelConfig, runtime: Runtime) -> dict[str, KernelCounter]:
    """Count the kernels that a token needs. A CUDA graph would launch them all at once, so none is used here."""
    model = _new_model(config, runtime)
    model.backbone.to(runtime.dtype).eval()
    counts = {}
    for name, temperature in {"greedy": 0.0, "sampled": 0.7}.items():
        scheduler = Scheduler(model, use_graphs=False)
        scheduler.add(list(range(8, 40)), Sampling(temperature=temperature, seed=0))
        scheduler.step()  # This one reads the prompt.
        counts[f"decoded token, {name}"] = _count(runtime, scheduler.step)
    return counts


def _count_pass(loop: Loop, batch_size: int) -> KernelCounter:
    batch = loop.algorithm.collate(range(batch_size))
    return _count(loop.model.runtime, lambda: loop.accumulate([batch], batch.count))


def _update(loop: Loop) -> None:
    loop.optimizer.clip_gradients()
    loop.optimizer.step(learning_rate=1e-4)


def _count(runtime: Runtime, work: Callable[[], object]) -> KernelCounter:
    counter = KernelCounter(runtime)
    with counter.counting():
        work()
    return counter


def _new_model(config: ModelConfig, runtime: Runtime) -> LanguageModel:
    return LanguageModel(new_model(config, seed=0).to(runtime.device), byte_tokenizer(), runtime)


def _make_loop(model: LanguageModel, record_type: str, batch_size: int, seq_len: int, folder: Path) -> Loop:
    """Return a training loop over generated stories, which are enough for a few steps."""
    rng = Random(0)
    stories = [story(rng)[: seq_len // 3] for _ in range(12 * ACCUMULATION_STEPS * batch_size * max(1, seq_len // 512))]
    rows: list[dict[str, Any]] = [
        {"text": text} if record_type == "pretrain" else {"prompt": text[:20], "response": text} for text in stories
    ]
    path = folder / f"{record_type}.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    values = {"data_path": (str(path),), "val_fraction": 0, "save_dir": str(folder), "max_seq_len": seq_len}
    values |= {"batch_size": batch_size, "accumulation_steps": ACCUMULATION_STEPS, "max_steps": 2, "use_compile": False}
    settings = SftSettings.from_flat(values)
    data = PackedData(settings, DataSource(settings.data, model.tokenizer), record_type)
    plan = make_plan(SFT, settings, data, model, world_size=1)
    algorithm = NextTokenPrediction(settings, data, model, SINGLE_PROCESS)
    return Loop(plan, model, algorithm, Optimizer(model, plan.optimizer), TrainerState(), SINGLE_PROCESS)
