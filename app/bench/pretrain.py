"""How much sooner Kindling reaches the held-out loss of the plain recipe.

Both get the same documents, tokenizer, shape and precision, each in a process of its own, and each schedule ends with
its time. Both saved models are then reloaded and measured by the same code. Kindling is given less and less time until
it no longer reaches the peer's loss, so the ratio is that of a run that really did, not an interpolation.
"""

import json
import logging
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...dataset.cache import INDEX, Tokens
from ...dataset.packing import ChatRows, Part
from ...dataset.passages import passages
from ...dataset.sample import text_sample
from ...dataset.settings import DataSettings
from ...dataset.starter import starter_text
from ...device.errors import UserError
from ...device.precision import dtype_name
from ...device.runtime import Runtime
from ...eval.likelihood import measure_likelihood
from ...model.config_json import config_to_json
from ...model.lookup import load
from ...model.presets import PRESETS, VOCAB_SIZE
from ...model.settings import DeviceSettings, setting
from ...model.storage import read_json, write_json
from ...model.tokenizer import Tokenizer
from ...model.vocabulary import train_bpe
from .report import Report

log = logging.getLogger(__name__)

DOCUMENT_CHARACTERS = 950  # About 195 tokens on average, and so within the peer's rows.
PEER_ROW_LENGTH = 340  # MiniMind's default.
HELD_OUT_DOCUMENTS = 256
SPEEDUPS = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12, 16)  # The ratios that are tried.
FIRST_TRY = 5


@dataclass(frozen=True, kw_only=True)
class PretrainBenchSettings(DeviceSettings, DataSettings):
    minutes: float = setting(8.0, "pretrain: the peer's training time", above=0)
    preset: str = setting("5m", "pretrain: the shape of both models", choices=tuple(PRESETS))
    peer_batch_size: int = setting(
        2, "pretrain: the peer's rows per step; the default is tuned for 8 minutes on a CPU", least=1
    )
    peer_learning_rate: float = setting(7e-4, "pretrain: the peer's learning rate, tuned likewise", above=0)


def bench_pretrain(settings: PretrainBenchSettings) -> Report:
    runtime = Runtime.choose(settings.device, settings.dtype, PRESETS[settings.preset].hidden_size)
    with tempfile.TemporaryDirectory() as temporary:
        contest = Contest(settings, runtime, Path(temporary))
        peer = contest.run_peer()
        ours, place = [], SPEEDUPS.index(FIRST_TRY)
        while 0 <= place < len(SPEEDUPS):
            ours.append(contest.run_ours(SPEEDUPS[place]))
            reached = [run["bits_per_byte"] <= peer["bits_per_byte"] for run in ours]
            if reached[-1] != reached[0]:
                break
            place += 1 if reached[-1] else -1
    setup = f"Pretraining {contest.config}\non {runtime}"
    best = min(
        (run for run, won in zip(ours, reached, strict=True) if won), key=lambda run: run["seconds"], default=None
    )
    if best is None:
        return Report(
            setup,
            [peer, *ours],
            {"speedup": None, "memory_ratio": None},
            "Kindling did not reach the plain recipe's loss.",
        )
    speedup, memory = peer["seconds"] / best["seconds"], best["peak_MB"] and best["peak_MB"] / peer["peak_MB"]
    verdict = f"Kindling reached the plain recipe's loss {speedup:.1f} times sooner" + (
        f", in {memory:.2f} of its memory." if memory else "."
    )
    return Report(setup, [peer, *ours], {"speedup": speedup, "memory_ratio": memory}, verdict)


class Contest:
    def __init__(self, settings: PretrainBenchSettings, runtime: Runtime, folder: Path) -> None:
        self.settings, self.folder = settings, folder
        self.device, self.dtype = str(runtime.device), dtype_name(runtime.dtype)
        if not settings.data_path:
            log.warning(
                "No --data_path: the starter data is too easy to tell trainers apart. Give some 10 MB of real text."
            )
            settings = replace(settings, data_path=(str(starter_text(folder)),))
        documents = [
            passage.text
            for text in text_sample(settings, "pretrain")
            for passage in passages([text], DOCUMENT_CHARACTERS)
        ]
        if len(documents) < 100:
            raise UserError("This benchmark needs at least 100 kB of text. Give more with --data_path.")
        every = max(20, len(documents) // HELD_OUT_DOCUMENTS)
        held_out = documents[::every]
        del documents[::every]
        (folder / "train.jsonl").write_text(
            "".join(json.dumps({"text": text}) + "\n" for text in documents), encoding="utf-8"
        )
        self.tokenizer = train_bpe(documents, VOCAB_SIZE)
        self.tokenizer.save(folder / "tokenizer")
        self.config = replace(PRESETS[settings.preset], vocab_size=len(self.tokenizer))
        self.held_out = _each_alone(held_out, self.tokenizer)

    def run_peer(self) -> dict[str, Any]:
        settings, output = self.settings, self.folder / "peer"
        log.info(f"The plain recipe, for {60 * settings.minutes:.0f} s")
        self.tokenizer.save(output)
        write_json(output / "config.json", config_to_json(self.config))
        job = {
            "folder": str(output),
            "data": str(self.folder / "train.jsonl"),
            "device": self.device,
            "dtype": self.dtype,
        }
        tuning = {
            "batch_size": settings.peer_batch_size,
            "learning_rate": settings.peer_learning_rate,
            "row_length": PEER_ROW_LENGTH,
        }
        _run_module(f"{__package__}.plain_recipe", json.dumps(job | tuning | {"seconds": 60 * settings.minutes}))
        return self._measure("plain recipe", output, **read_json(output / "result.json"))

    def run_ours(self, speedup: float) -> dict[str, Any]:
        minutes, output = self.settings.minutes / speedup, self.folder / "ours"
        log.info(f"Kindling, for {60 * minutes:.0f} s")
        flags = {
            "data_path": self.folder / "train.jsonl",
            "tokenizer": self.folder / "tokenizer",
            "preset": self.settings.preset,
            "val_fraction": 0,
        }
        flags |= {
            "minutes": minutes,
            "device": self.device,
            "dtype": self.dtype,
            "save_dir": self.folder,
            "save_weight": output.name,
        }
        _run_module("kindling.app", "pretrain", "--overwrite", *(f"--{name}={value}" for name, value in flags.items()))
        run = read_json(output / "run.json")
        seconds = run["setup_seconds"] + run["position"]["clock"]  # With its tokenising, as the peer's time is.
        return self._measure("Kindling", output, seconds, run["position"]["tokens"], run["peak_memory"])

    def _measure(self, name: str, folder: Path, seconds: float, tokens: int, peak_memory: int | None) -> dict[str, Any]:
        bits = measure_likelihood(load(folder, self.device, "float32"), self.held_out, batch_size=4)["val_bpb"]
        log.info(f"  {bits:.4f} bits per byte")
        speed = {"seconds": round(seconds, 1), "real_tokens_per_second": round(tokens / seconds)}
        return {
            "trainer": name,
            **speed,
            "bits_per_byte": round(bits, 4),
            "peak_MB": peak_memory and round(peak_memory / 1e6),
        }


def _each_alone(documents: list[str], tokenizer: Tokenizer) -> ChatRows:
    """Rows in which no document sees another, since that is all that the peer was trained on."""
    encoded = [[tokenizer.end_of_text, *ids] for ids in tokenizer.encode_batch(documents)]
    index = np.zeros(len(encoded), INDEX)
    index["length"] = [len(ids) for ids in encoded]
    index["start"] = index["length"].cumsum() - index["length"]
    ids = np.concatenate(encoded).astype(np.uint32)
    return ChatRows(Part.whole(Tokens(ids, np.ones(len(ids), np.uint8), index)), PEER_ROW_LENGTH, seed=0)


def _run_module(module: str, *arguments: str) -> None:
    done = subprocess.run([sys.executable, "-m", module, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(f"{module} failed:\n{done.stderr[-2000:]}")
