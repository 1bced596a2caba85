"""Write the dataset that Kindling and its baseline both train on."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from ..base.errors import UserError
from ..dataset.reader import Reader
from ..dataset.records import Conversation, Dialogue, Pair, Problem, Record
from ..dataset.settings import DataSettings
from ..dataset.starter.stories import story
from ..dataset.tokenizing import TRAINED, tokenize_record
from ..text.messages import Message, Role
from ..text.renderer import Renderer

SEQ_LEN = 512
MAX_RECORDS = 1000
NUM_GENERATED_LABELS = 77
MAX_LABELS = 500


class BenchDataset(NamedTuple):
    path: Path
    mean_tokens: float  # Per record.
    label_fraction: float  # The fraction of those tokens that count toward the loss.
    prefix_len: int  # The tokens that begin every record alike.
    max_len: int


def write_dataset(stage: str, path: str | None, renderer: Renderer, count: int, folder: Path) -> BenchDataset:
    """Write the first `count` records that fit in SEQ_LEN tokens and have no tools, in a format that TRL reads too."""
    usable = (
        record
        for record in (read_records(stage, path) if path else _synthetic_records(stage))
        if isinstance(record, Conversation | Pair | Problem)
        and not record.tools
        and tokenize_record(record, renderer)[0].max_len <= SEQ_LEN
    )
    records = list(islice(usable, count))
    if len(records) < (count if stage == "dpo" else 1):
        raise UserError(f"{path} has too few records that fit in {SEQ_LEN} tokens and use no tools. Use a larger file.")
    return _write(records, renderer, folder / f"{stage}.jsonl")


def write_labeled_dataset(path: str | None, renderer: Renderer, folder: Path) -> BenchDataset:
    """Write a random sample of a table's rows, each with a system prompt that lists all of the table's labels."""
    records = read_records("sft", path) if path else islice(_synthetic_records("labels"), MAX_RECORDS)
    exchanges = [record.messages[-2:] for record in records if isinstance(record, Conversation)]
    labels = sorted({exchange[-1]["content"] for exchange in exchanges})
    if len(labels) > MAX_LABELS:
        raise UserError(f"{path} has {len(labels):,} different answers. Use a table with at most {MAX_LABELS} labels.")
    system: Message = {"role": "system", "content": f"Reply with one of these labels: {', '.join(labels)}"}
    sample = Random(0).sample(exchanges, min(MAX_RECORDS, len(exchanges)))
    return _write([Conversation([system, *exchange]) for exchange in sample], renderer, folder / "labels.jsonl")


def read_records(stage: str, path: str) -> Iterator[Record]:
    data = DataSettings(data_path=(path,))
    return (placed.record for placed in Reader(data.files(), data, stage))


def _write(records: Sequence[Conversation | Pair | Problem], renderer: Renderer, file: Path) -> BenchDataset:
    file.write_text("".join(json.dumps(_as_trl_row(record)) + "\n" for record in records), encoding="utf-8")
    encoded = [tokenize_record(record, renderer)[0] for record in records]
    num_tokens = sum(len(record.ids) for record in encoded)
    num_labels = sum(mark & TRAINED for record in encoded for mark in record.loss_mask)
    columns = zip(*(record.ids[: record.prompt_len] for record in encoded), strict=False)
    prefix_len = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
    max_len = max(record.max_len for record in encoded)
    return BenchDataset(file, num_tokens / len(records), num_labels / num_tokens, prefix_len, max_len)


def _synthetic_records(stage: str) -> Iterator[Dialogue]:
    """Yield records about as long as those of Alpaca, Banking77, Raschka's preference pairs or GSM8K."""
    rng = Random(0)

    def turn(role: Role, num_stories: int = 1, max_words: int | None = None) -> list[Message]:
        words = " ".join(story(rng) for _ in range(num_stories)).split()
        return [{"role": role, "content": " ".join(words[:max_words])}]

    for _ in range(100 * MAX_RECORDS):
        if stage == "sft":
            yield Conversation(turn("user", max_words=15) + turn("assistant", num_stories=rng.randint(1, 6)))
        elif stage == "labels":
            label: Message = {"role": "assistant", "content": f"topic_{rng.randrange(NUM_GENERATED_LABELS)}"}
            yield Conversation([*turn("user", max_words=12), label])
        elif stage == "dpo":
            prompt = turn("user", max_words=12)
            chosen = turn("assistant", max_words=rng.randint(8, 20))
            rejected = turn("assistant", max_words=rng.randint(8, 20))
            yield Pair(prompt, chosen, rejected)
        else:
            yield Problem([{"role": "user", "content": f"Continue at length: {story(rng)}"}], [])


def _as_trl_row(record: Conversation | Pair | Problem) -> dict[str, Any]:
    if isinstance(record, Conversation):
        return {"prompt": record.messages[:-1], "completion": record.messages[-1:]}
    if isinstance(record, Pair):
        return {"prompt": record.prompt, "chosen": record.chosen, "rejected": record.rejected}
    return {"prompt": record.prompt}
