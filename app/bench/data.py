"""How fast files become packed rows, beside the bare tokenizers library; in how much memory; and how soon again.

A shared machine's speed drifts over minutes. So Kindling is paused every few seconds for the library to take a turn.
"""

import json
import logging
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

from tokenizers import Tokenizer

from ...dataset.sample import text_sample
from ...dataset.settings import DataSettings
from ...dataset.starter import starter_text
from ...device.errors import UserError
from ...model.presets import VOCAB_SIZE
from ...model.settings import setting
from ...model.vocabulary import train_bpe
from .report import Report

log = logging.getLogger(__name__)


SECONDS_BETWEEN_TURNS, BARE_BATCH = 3, 1000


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
    megabytes: float = setting(1000.0, "data: the size of the largest texts; conversations get a tenth of it", above=0)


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
            largest = settings.megabytes / (10 if FORMS[form][0] == "sft" else 1)
            for megabytes in (largest / 10, largest):
                rows.append(_measure(form, texts, megabytes, folder))
                log.info(", ".join(f"{name} {value}" for name, value in rows[-1].items()))
    figures = {
        "lowest_share_of_bare_rate": min(row["share"] for row in rows),
        "most_extra_MB": max(row["extra_MB"] or 0 for row in rows) or None,
        "slowest_second_run": max(row["second_run_s"] for row in rows),
        "lowest_share_kept_at_ten_times_the_input": min(
            large["share"] / small["share"] for small, large in zip(rows[::2], rows[1::2], strict=True)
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

        bare_texts = cycle(map(write, texts) if extension == "txt" else texts)
        library, rates = Tokenizer.from_file(str(folder / "tokenizer" / "tokenizer.json")), []

        def take_turn() -> None:
            """Its fastest call, on text that is already in memory. It does not even fetch the ids."""
            batch, start = list(islice(bare_texts, BARE_BATCH)), time.perf_counter()
            tokens = sum(map(len, library.encode_batch_fast(batch, add_special_tokens=False)))
            rates.append(tokens / (time.perf_counter() - start))

        take_turn()
        first = _prepare([str(path), stage, str(folder / "tokenizer")], take_turn)
        take_turn()
        second = _prepare([str(path), stage, str(folder / "tokenizer")], None)
    rate, bare = first["tokens"] / first["seconds"], fmean(rates[1:])  # The first turn warms the library's cache.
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


def _prepare(arguments: list[str], take_turn: Callable[[], None] | None) -> dict[str, Any]:
    """In a process of its own. Its `seconds` leave the pauses out. Windows cannot pause one."""
    command, pauses = [sys.executable, "-m", f"{__package__}.data_job", *arguments], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            process.stdout.readline()
            while take_turn and sys.platform != "win32" and not _ends_soon(process):
                process.send_signal(signal.SIGSTOP)
                paused = time.time()
                take_turn()
                pauses.append((paused, time.time()))
                process.send_signal(signal.SIGCONT)
            printed, errors = process.communicate()
        finally:
            process.kill()
    if process.returncode:
        raise UserError(f"Preparing the data failed:\n{errors[-2000:]}")
    result: dict[str, Any] = json.loads(printed)
    waited = sum(end - start for start, end in pauses if end <= result["end"])
    return result | {"seconds": result["end"] - result["start"] - waited}


def _ends_soon(process: subprocess.Popen[str]) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(SECONDS_BETWEEN_TURNS)
    return process.returncode is not None


def _numbered(texts: list[str]) -> Iterator[str]:
    """The text over and over, with no two passages alike."""
    return (f"{number} {texts[number % len(texts)]} {number}" for number in count())
