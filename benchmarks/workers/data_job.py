"""The worker of `kindling bench data`. It times what a training run does with its data before the first step."""

import json
import sys
import time
from pathlib import Path

from ...dataset.corpus import read_corpus
from ...dataset.settings import SplitSettings
from ...device.memory import process_peak_memory
from ...text.tokenizer import Tokenizer


def prepare(path: str, stage: str, tokenizer: str) -> None:
    memory_before = process_peak_memory()
    start = time.time()
    print("started", flush=True)
    corpus = read_corpus(SplitSettings(data_path=(path,)), Tokenizer.load(Path(tokenizer)), stage, Path(path).parent)
    rows, _ = corpus.rows(corpus.default_seq_len(), seed=0)
    rows.batch([0])
    end = time.time()
    memory_after = process_peak_memory()
    extra_memory = memory_after - memory_before if memory_after and memory_before else None
    tokens = len(corpus.train.tokens.ids)
    print(json.dumps({"start": start, "end": end, "tokens": tokens, "extra_memory": extra_memory}))


if __name__ == "__main__":
    prepare(*sys.argv[1:])
