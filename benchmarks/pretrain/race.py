"""The data and the scoring that every trainer in the pretraining benchmark shares.

Each run has its own process, and a learning rate schedule that ends at its time limit. Its time includes tokenizing.
The saved model is then reloaded, and evaluated on held-out documents.
"""

import json
import logging
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...base.errors import UserError
from ...base.files import read_json, write_json
from ...dataset.cache import INDEX, Tokens
from ...dataset.files.passages import passages
from ...dataset.packing import ChatRows, Part
from ...dataset.reader import text_sample
from ...dataset.starter import starter_text
from ...device.precision import dtype_name
from ...eval.likelihood import likelihood_metrics, record_totals
from ...model.loading import load
from ...text.tokenizer import Tokenizer
from ...text.vocabulary import train_bpe
from ...trainer.planning.presets import PRESETS, VOCAB_SIZE
from ..report import megabytes
from ..settings import BenchSettings
from .sweep import Trial

log = logging.getLogger(__name__)

DOCUMENT_CHARACTERS = 950  # That is about 200 tokens on average.
HELD_OUT_DOCUMENTS = 256
FITTING_SHARE = 0.9  # The baselines' rows are just long enough for this share of the documents.


class Result(NamedTuple):
    """One run. The field names are the columns of the report."""

    trainer: str
    preset: str
    dtype: str
    batch_size: int
    learning_rate: float
    seconds: float
    real_tokens_per_second: int
    bits_per_byte: float
    peak_MB: int | None


class Race:
    """It prepares the documents and the tokenizer in `folder`, and runs any trainer on them."""

    def __init__(self, settings: BenchSettings, folder: Path) -> None:
        self._settings = settings
        self._folder = folder
        self._runtime = settings.hardware.runtime(PRESETS[settings.preset].hidden_size)
        documents = _read_documents(settings, folder)
        stride = max(20, len(documents) // HELD_OUT_DOCUMENTS)
        held_out = documents[::stride]
        del documents[::stride]
        self._data_path = folder / "train.jsonl"
        self._data_path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents), encoding="utf-8")
        self._tokenizer = train_bpe(documents, VOCAB_SIZE)
        self._tokenizer.save(folder / "tokenizer")
        lengths = [len(ids) + 2 for ids in self._tokenizer.encode_batch(documents)]
        self._seq_len = 8 * math.ceil(np.quantile(lengths, FITTING_SHARE) / 8)
        self._num_tokens = sum(lengths)
        log.info(self.setup)
        self._held_out = _pack_separately(held_out, self._tokenizer, self._seq_len)

    @property
    def setup(self) -> str:
        sizes = "each trainer's own size" if self._settings.own_size else f"--preset {self._settings.preset}"
        data = f"The text has {self._num_tokens:,} tokens, and the baselines' rows have {self._seq_len}."
        return f"Pretraining at {sizes} on {self._runtime}. {data}"

    def run_peer(self, name: str, packs: bool, trial: Trial) -> Result:
        output = self._folder / "baseline"
        seconds = 60 * self._settings.minutes
        log.info(f"Training with the {name} for {seconds:.0f} s, with {trial}")
        config = replace(PRESETS[trial.preset], vocab_size=len(self._tokenizer))
        self._tokenizer.save(output)
        write_json(output / "config.json", config.to_json())
        dtype = dtype_name(self._settings.hardware.runtime(config.hidden_size).dtype)
        arguments = {
            "folder": str(output),
            "data": str(self._data_path),
            "device": str(self._runtime.device),
            "dtype": dtype,
            "packs": packs,
            "batch_size": trial.batch_size,
            "learning_rate": trial.learning_rate,
            "seq_len": self._seq_len,
            "seconds": seconds,
        }
        _run_module("kindling.benchmarks.workers.peer_pretraining", json.dumps(arguments))
        return self._evaluate(name, output, trial, dtype, **read_json(output / "result.json"))

    def run_kindling(self, minutes: float) -> Result:
        """Every run starts with an empty token cache, so that it tokenizes as the baselines do."""
        log.info(f"Training with Kindling for {60 * minutes:.0f} s")
        save_dir = self._folder / f"kindling-{minutes}"
        flags = {
            "data_path": self._data_path,
            "tokenizer": self._folder / "tokenizer",
            "val_fraction": 0,
            "minutes": minutes,
            "device": self._runtime.device,
            "dtype": self._settings.hardware.dtype,
            "save_dir": save_dir,
        }
        if not self._settings.own_size:
            flags["preset"] = self._settings.preset
        _run_module("kindling.app", "pretrain", *(f"--{name}={value}" for name, value in flags.items()))
        run = read_json(save_dir / "pretrain/run.json")
        seconds = run["setup_seconds"] + run["position"]["clock"]
        tokens = run["position"]["tokens"]
        chosen = run["settings"]
        trial = Trial(chosen["preset"], chosen["batch_size"] * chosen["accumulation_steps"], chosen["learning_rate"])
        folder = save_dir / "pretrain"
        return self._evaluate("Kindling", folder, trial, chosen["dtype"], seconds, tokens, run["peak_memory"])

    def _evaluate(
        self, name: str, folder: Path, trial: Trial, dtype: str, seconds: float, tokens: int, peak_memory: int | None
    ) -> Result:
        model = load(folder, str(self._runtime.device), "float32")
        bits = likelihood_metrics(record_totals(model, self._held_out, batch_size=4))["val_bpb"]
        log.info(f"  {bits:.4f} bits per byte")
        return Result(
            trainer=name,
            preset=trial.preset,
            dtype=dtype,
            batch_size=trial.batch_size,
            learning_rate=trial.learning_rate,
            seconds=round(seconds, 1),
            real_tokens_per_second=round(tokens / seconds),
            bits_per_byte=round(bits, 4),
            peak_MB=megabytes(peak_memory),
        )


def _read_documents(settings: BenchSettings, folder: Path) -> list[str]:
    if not settings.data.data_path:
        log.warning("The starter data is too easy to tell trainers apart. Pass 10 MB of real text as --data_path.")
        settings = settings.updated(data_path=(str(starter_text(folder)),))
    texts = text_sample(settings.data, "pretrain")
    documents = [passage.text for text in texts for passage in passages([text], DOCUMENT_CHARACTERS)]
    if len(documents) < 100:
        raise UserError("This benchmark needs at least 100 kB of text. Give more with --data_path.")
    return documents


def _pack_separately(documents: list[str], tokenizer: Tokenizer, seq_len: int) -> ChatRows:
    """Pack the documents so that none attends to another, because the plain recipe is trained on single documents.

    They are cut to the baselines' row length, so that no baseline is scored at a position that it never trained on.
    """
    encoded = [[tokenizer.end_of_text, *ids][:seq_len] for ids in tokenizer.encode_batch(documents)]
    index = np.zeros(len(encoded), INDEX)
    index["length"] = [len(ids) for ids in encoded]
    index["start"] = index["length"].cumsum() - index["length"]
    ids = np.concatenate(encoded).astype(np.uint32)
    return ChatRows(Part.whole(Tokens(ids, np.ones(len(ids), np.uint8), index)), seq_len, seed=0)


def _run_module(module: str, *arguments: str) -> None:
    process = subprocess.run([sys.executable, "-m", module, *arguments], capture_output=True, text=True, check=False)
    if process.returncode:
        raise UserError(f"{module} failed:\n{process.stderr[-2000:]}")
