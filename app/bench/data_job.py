"""One measurement for `kindling bench data`. Its clock starts after the imports."""

import json
import sys
import time
from itertools import islice
from pathlib import Path

import tokenizers

from ...dataset.corpus import read_corpus
from ...dataset.reader import Reader
from ...dataset.records import Conversation, Passage
from ...dataset.settings import SplitSettings
from ...device.runtime import process_peak_memory
from ...model.tokenizer import Tokenizer

BARE_RECORDS, BARE_BATCH = 12_000, 1000


def prepare(settings: SplitSettings, stage: str, tokenizer: Path) -> dict[str, float | None]:
    """All that a training run does with its data before the first step."""
    idle, start = process_peak_memory(), time.perf_counter()
    corpus = read_corpus(settings, Tokenizer.load(tokenizer), stage, Path(settings.data_path[0]).parent)
    rows, _ = corpus.rows(corpus.fitting_length(), seed=0)
    rows.batch([0])
    seconds, peak = time.perf_counter() - start, process_peak_memory()
    return {"seconds": seconds, "tokens": len(corpus.train.tokens.ids), "extra_memory": peak and idle and peak - idle}


def bare(settings: SplitSettings, stage: str, tokenizer: Path) -> dict[str, float | None]:
    """The library's fastest call, on texts that are already in memory. It does not even fetch the ids."""
    records = (placed.record for placed in islice(Reader(settings.files(), settings, stage), BARE_RECORDS))
    texts = [
        record.text if isinstance(record, Passage) else "".join(turn["content"] for turn in record.messages)
        for record in records
        if isinstance(record, Passage | Conversation)
    ]
    backend, tokens, start = tokenizers.Tokenizer.from_file(str(tokenizer / "tokenizer.json")), 0, time.perf_counter()
    for at in range(0, len(texts), BARE_BATCH):
        tokens += sum(map(len, backend.encode_batch_fast(texts[at : at + BARE_BATCH], add_special_tokens=False)))
    return {"rate": tokens / (time.perf_counter() - start)}


if __name__ == "__main__":
    job, path, stage, tokenizer = sys.argv[1:]
    print(json.dumps({"prepare": prepare, "bare": bare}[job](SplitSettings(data_path=(path,)), stage, Path(tokenizer))))
