"""Records to token ids, with what the split and the packer need to know about each."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from ..device.errors import UserError
from ..model.renderer import Renderer
from ..model.tokenizer import Tokenizer
from .records import Conversation, Passage, Record

Placed = Iterable[tuple[str, Record]]


class Encoded(NamedTuple):
    ids: list[int]
    trained: list[bool] | None  # None when every token is.
    prompt: int  # A hash. Records that share it stay on one side of the held-out split.
    content: int  # A hash of the whole record, to count duplicates by.
    size: int  # In bytes, which unlike tokens do not depend on the tokenizer.


def encode_passages(records: Placed, tokenizer: Tokenizer) -> Iterator[Encoded]:
    stream = iter(records)
    while group := [_passage(place, record) for place, record in islice(stream, 512)]:
        for passage, ids in zip(group, tokenizer.encode_batch([passage.text for passage in group]), strict=True):
            ids = tokenizer.start_of_text * passage.first + ids + [tokenizer.end_of_text] * passage.last
            content = _hash(text := passage.text.encode())
            yield Encoded(ids, None, content, content, len(text))


def encode_conversations(records: Placed, renderer: Renderer, notes: Counter[str]) -> Iterator[Encoded]:
    """`notes` gains the count of conversations with no reply, and of the uses of each tool."""
    for place, record in records:
        if not isinstance(record, Conversation):
            raise UserError(
                f"{place} holds plain text, and this stage learns from conversations. "
                "Use `kindling pretrain` for text, or give records with messages, or with instruction and output."
            )
        try:
            examples = renderer.examples(record.messages, record.tools)
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        notes["no reply"] += not examples
        notes["reasoning"] += any("reasoning_content" in message for message in record.messages)
        notes["tools"] += bool(record.tools) or any("tool_calls" in message for message in record.messages)
        notes.update(f"tool {tool['function']['name']}" for tool in record.tools)
        question = next((message["content"] for message in record.messages if message["role"] == "user"), "")
        prompt = _hash(" ".join(question.casefold().split()).encode())
        whole = json.dumps([record.messages, record.tools], ensure_ascii=False).encode()
        for number, example in enumerate(examples):
            yield Encoded(example.ids, example.trained, prompt, _hash(whole + b" " * number), len(whole))


def _passage(place: str, record: Record) -> Passage:
    if not isinstance(record, Passage):
        raise UserError(
            f"{place} holds a conversation, and this stage learns from plain text. Use `kindling sft` for it."
        )
    return record


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)
