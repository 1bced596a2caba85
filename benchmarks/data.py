"""Measure data preparation, from a file to packed sequences: its speed, its memory, and the time of a cached run.

The baseline is the tokenizers library alone. A shared machine's speed drifts over minutes, so Kindling is paused every
few seconds while the baseline is timed.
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
from itertools import count, cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from ..base.errors import UserError
from ..dataset.reader import text_sample
from ..dataset.starter import starter_text
from ..text.vocabulary import train_bpe
from ..trainer.planning.presets import VOCAB_SIZE
from .report import Report, megabytes
from .settings import BenchSettings

log = logging.getLogger(__name__)

SECONDS_BETWEEN_PAUSES = 3
BASELINE_BATCH_SIZE = 1000


class FileFormat(NamedTuple):
    stage: str
    extension: str
    serialize: Callable[[str], str]  # This turns one passage into its text in the file.


def _as_conversation(text: str) -> str:
    split = text.find(" ", len(text) // 5) + 1
    messages = [{"role": "user", "content": text[:split]}, {"role": "assistant", "content": text[split:]}]
    return json.dumps({"messages": messages}, ensure_ascii=False) + "\n"


FORMATS = {
    "one line of text": FileFormat("pretrain", "txt", lambda text: re.sub(r"\s+", " ", text) + " "),
    "JSON Lines": FileFormat("pretrain", "jsonl", lambda text: json.dumps({"text": text}, ensure_ascii=False) + "\n"),
    "conversations": FileFormat("sft", "jsonl", _as_conversation),
}


def bench_data(settings: BenchSettings) -> Report:
    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if not settings.data.data_path:
            log.warning("The starter data has too small a vocabulary to be typical. Pass real text as --data_path.")
            settings = settings.updated(data_path=(str(starter_text(folder)),))
        texts = text_sample(settings.data, "pretrain")
        train_bpe(texts, VOCAB_SIZE).save(folder / "tokenizer")
        for format_name, file_format in FORMATS.items():
            largest = settings.megabytes / 10 if file_format.stage == "sft" else settings.megabytes
            for size_mb in (largest / 10, largest):
                rows.append({"input": format_name} | _measure(file_format, texts, size_mb, folder))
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
    setup = "From a file to packed sequences. The bare rate is that of tokenizers' encode_batch_fast on text in memory."
    return Report(setup, rows, figures, verdict)


def _measure(file_format: FileFormat, texts: list[str], size_mb: float, folder: Path) -> dict[str, Any]:
    """Write a file of this size, and time preparing it twice. The second run reads the first one's cache."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = Path(scratch, f"data.{file_format.extension}")
        passages = _unique_passages(texts)
        written = 0
        with path.open("wb") as file:
            while written < size_mb * 1e6:
                written += file.write(file_format.serialize(next(passages)).encode())

        baseline_texts = cycle(map(file_format.serialize, texts) if file_format.extension == "txt" else texts)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer" / "tokenizer.json"))
        baseline_rates = []

        def time_baseline() -> None:
            """Time the library's fastest call, on text that is already in memory, without even fetching the ids."""
            batch = list(islice(baseline_texts, BASELINE_BATCH_SIZE))
            start = time.perf_counter()
            tokens = sum(map(len, tokenizer.encode_batch_fast(batch, add_special_tokens=False)))
            baseline_rates.append(tokens / (time.perf_counter() - start))

        arguments = [str(path), file_format.stage, str(folder / "tokenizer")]
        time_baseline()
        first = _run_worker(arguments, while_paused=time_baseline)
        time_baseline()
        second = _run_worker(arguments, while_paused=None)
    rate = first["tokens"] / first["seconds"]
    baseline_rate = fmean(baseline_rates[1:])  # The first call only warms up the library's cache.
    return {
        "MB": megabytes(written),
        "seconds": round(first["seconds"], 2),
        "tokens_per_second": round(rate),
        "bare": round(baseline_rate),
        "share": round(rate / baseline_rate, 2),
        "extra_MB": megabytes(first["extra_memory"]),
        "second_run_s": round(second["seconds"], 2),
    }


def _run_worker(arguments: list[str], while_paused: Callable[[], None] | None) -> dict[str, Any]:
    """Prepare the data in a subprocess, and pause it every few seconds to call `while_paused`.

    The result's `seconds` exclude the pauses. Windows cannot pause a process, so there are none there.
    """
    command = [sys.executable, "-m", f"{__package__}.workers.data_job", *arguments]
    pauses = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            process.stdout.readline()  # The worker prints a line when its imports are done.
            while while_paused and sys.platform != "win32" and not _exits_within(process, SECONDS_BETWEEN_PAUSES):
                process.send_signal(signal.SIGSTOP)
                pause_start = time.time()
                while_paused()
                pauses.append((pause_start, time.time()))
                process.send_signal(signal.SIGCONT)
            output, errors = process.communicate()
        finally:
            process.kill()
    if process.returncode:
        raise UserError(f"Preparing the data failed:\n{errors[-2000:]}")
    result: dict[str, Any] = json.loads(output)
    paused_seconds = sum(end - start for start, end in pauses if end <= result["end"])
    return result | {"seconds": result["end"] - result["start"] - paused_seconds}


def _exits_within(process: subprocess.Popen[str], seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _unique_passages(texts: list[str]) -> Iterator[str]:
    """Repeat the texts forever, and number them so that no two passages are the same."""
    return (f"{number} {texts[number % len(texts)]} {number}" for number in count())
