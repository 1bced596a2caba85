"""Keep a sample of a model's own data beside it, with which an export is checked."""

import json
import random
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...base.errors import UserError
from ...base.files import atomic_write
from ...dataset.reader import Reader, detect_stage
from ...dataset.records import Choice, Conversation, Dialogue, Passage, tools_of
from ...dataset.settings import DataSettings
from ...formats.replacement import BEST
from ...text.messages import Message

SAMPLE_FILE = "data_sample.jsonl"
SAMPLE_SIZE = 32
MAX_READ_CHARS = 2_000_000  # The sample is drawn from this much of the data's beginning.


def record_type_of(settings: DataSettings, record_type: str | None) -> str:
    """Return the stage's type of record. Distillation has none: it takes text or conversations."""
    return record_type or (detect_stage(settings, ("sft", "pretrain")) if settings.data_path else "sft")


def dialogues(settings: DataSettings, record_type: str | None) -> Iterator[Dialogue]:
    """Read the training data quietly. Plain text has no dialogues."""
    record_type = record_type_of(settings, record_type)
    if record_type != "pretrain":
        for record, _, _ in Reader(settings.files(), settings, record_type, quiet=True):
            assert not isinstance(record, Passage | Choice)
            yield record


def save_data_sample(settings: DataSettings, record_type: str | None, folder: Path) -> None:
    """Write some prompts into the folder of a run that is about to start. They lack the model's own system prompt."""
    if (folder / SAMPLE_FILE).exists():
        return
    own_system = {"role": "system", "content": settings.system}
    lines: dict[str, None] = {}
    size = 0
    with suppress(UserError):  # The run has accepted the data, but a reward may read it in another way than this.
        for record in dialogues(settings, record_type):
            turns = record.messages if isinstance(record, Conversation) else record.prompt
            end = max((index + 1 for index, turn in enumerate(turns) if turn["role"] == "user"), default=0)
            if end and not tools_of(record):
                prompt = [{"role": turn["role"], "content": turn["content"]} for turn in turns[:end]]
                lines[json.dumps({"messages": prompt[prompt[0] == own_system :]}) + "\n"] = None
            size += sum(100 + len(turn["content"]) for turn in turns if turn != own_system)
            if size > MAX_READ_CHARS:
                break
    if lines:
        with atomic_write(folder / SAMPLE_FILE) as temporary:
            temporary.write_text("".join(random.Random(0).sample(list(lines), min(len(lines), SAMPLE_SIZE))), "utf-8")


def read_data_sample(model_folder: Path) -> list[list[Message]]:
    """Return the prompts that the model's run kept, if it kept any."""
    path = (model_folder.parent if model_folder.name == BEST else model_folder) / SAMPLE_FILE
    try:
        return [json.loads(line)["messages"] for line in path.read_bytes().splitlines()] if path.is_file() else []
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{path} is damaged. Remove it, which loses only a check of exports.") from None
