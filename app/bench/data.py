"""How fast files become packed rows, beside the bare tokenizers library; in how much memory; and how soon again."""

import json
import logging
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from ...dataset.sample import text_sample
from ...dataset.settings import DataSettings
from ...dataset.starter import starter_text
from ...model.presets import VOCAB_SIZE
from ...model.settings import setting
from ...model.vocabulary import train_bpe
from .process import run_module
from .report import Report

log = logging.getLogger(__name__)


def _chat(text: str) -> str:
    cut = text.find(" ", len(text) // 5) + 1
    turns = [{"role": "user", "content": text[:cut]}, {"role": "assistant", "content": text[cut:]}]
    return json.dumps({"messages": turns}, ensure_ascii=False) + "\n"


# The stage, the file's extension, and how a passage is written in it.
FORMS: dict[str, tuple[str, str, Callable[[str], str]]] = {
    "one line of text": ("pretrain", "txt", lambda text: re.sub(r"\s+", " ", text) + " "),
    "JSON Lines": ("pretrain", "jsonl", lambda text: json.dumps({"text": text}, ensure_ascii=False) + "\n"),
    "conversations": ("sft", "jsonl", _chat),
}


@dataclass(frozen=True, kw_only=True)
class DataBenchSettings(DataSettings):
    megabytes: float = setting(1000.0, "data: the size of the larger inputs; the smaller are a tenth of it", above=0)


def bench_data(settings: DataBenchSettings) -> Report:
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if not settings.data_path:
            log.warning("No --data_path: the starter data has too few words to be typical. Give some real text.")
            settings = replace(settings, data_path=(str(starter_text(folder)),))
        texts = text_sample(settings, "pretrain")
        train_bpe(texts, VOCAB_SIZE).save(folder / "tokenizer")
        for form in FORMS:
            for megabytes in (settings.megabytes / 10, settings.megabytes):
                rows.append(_measure(form, texts, megabytes, folder))
                log.info(", ".join(f"{name} {value}" for name, value in rows[-1].items()))
    figures = {
        "lowest_share_of_bare_rate": min(row["share"] for row in rows),
        "most_extra_MB": max(row["extra_MB"] or 0 for row in rows) or None,
        "slowest_second_run": max(row["second_run_s"] for row in rows),
        "most_time_for_ten_times_the_input": max(
            large["seconds"] / small["seconds"] for small, large in zip(rows[::2], rows[1::2], strict=True)
        ),
    }
    verdict = "\n".join(f"{name.replace('_', ' ')}: {value:.2f}" for name, value in figures.items() if value)
    return Report(
        "From a file to packed rows, beside tokenizers' encode_batch_fast on text in memory", rows, figures, verdict
    )


def _measure(form: str, texts: list[str], megabytes: float, folder: Path) -> dict[str, Any]:
    stage, extension, write = FORMS[form]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path, written = Path(scratch, f"data.{extension}"), 0
        with path.open("wb") as file:
            pieces = _numbered(texts)
            while written < megabytes * 1e6:
                written += file.write(write(next(pieces)).encode())

        def run(job: str) -> Any:
            return json.loads(run_module(f"{__package__}.data_job", job, str(path), stage, str(folder / "tokenizer")))

        before, first, after, second = run("bare"), run("prepare"), run("bare"), run("prepare")
    rate, bare = first["tokens"] / first["seconds"], (before["rate"] + after["rate"]) / 2
    return {
        "input": form,
        "MB": round(written / 1e6),
        "seconds": round(first["seconds"], 2),
        "tokens_per_second": round(rate),
        "bare": round(bare),
        "share": round(rate / bare, 2),
        "extra_MB": first["extra_memory"] and round(first["extra_memory"] / 1e6),
        "second_run_s": round(second["seconds"], 2),
    }


def _numbered(texts: list[str]) -> Iterator[str]:
    """The text over and over, with no two passages alike."""
    return (f"{number} {texts[number % len(texts)]} {number}" for number in count())
