"""Tokenize records: their token ids, and a loss mask that says which of those are trained on.

Records are tokenized a batch at a time, on every core, while the next batch is being read.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from ..text.messages import Message
from ..text.renderer import INLINE_REASONING, Example, Renderer, Span
from ..text.replacement import what_is_lost
from ..text.tokenizer import Tokenizer
from .reader import Reader
from .records import Conversation, Dialogue, Pair, Passage, Record, Solution, messages_of, tools_of
from .stats import ReadStats

BATCH_CHARS = 1 << 19
# Each value of a loss mask is made of these two bits.
TRAINED = 1  # The token counts in the loss.
NEGATIVE = 2  # The token is in a pair's rejected reply, or ends a wrong step.


class TemplateTooNarrow(Exception):
    """The chat template cannot express some part of the data, which the message names."""


class TokenizedRecord(NamedTuple):
    """One training example. A preference pair is stored as its prompt, the chosen reply, then the rejected reply."""

    ids: list[int]
    loss_mask: bytes  # One value per token; empty for plain text, all of which is trained on.
    prompt_len: int  # The number of tokens before the first trained one.
    max_len: int  # The sequence length that it needs. For a pair, that is the prompt and the longer reply.


class RenderedRecord(NamedTuple):
    record: Passage | Dialogue
    source: int  # Which --data_path it comes from.
    sequences: list[list[Span]]  # The text to tokenize.


Tokenized = tuple[RenderedRecord, list[TokenizedRecord]]


def tokenize(reader: Reader, tokenizer: Tokenizer) -> Iterator[Tokenized]:
    """Yield every record that the reader has, in order, with its training examples."""
    if reader.stage == "pretrain":
        records = reader.map(_render_passage)
        tokenize_batch = partial(_tokenize_passages, tokenizer)
    else:
        renderer = Renderer(tokenizer)
        records = reader.map(partial(_render_dialogue, renderer, reader.stats))
        tokenize_batch = partial(_tokenize_dialogues, renderer)
    with ThreadPoolExecutor(2) as pool:  # The cores have one batch to work on while Python unpacks the other.
        pending: deque[Future[list[Tokenized]]] = deque()
        for batch in _batches(records):
            pending.append(pool.submit(tokenize_batch, batch))
            if len(pending) > 2:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def tokenize_record(record: Dialogue, renderer: Renderer) -> list[TokenizedRecord]:
    """Tokenize one record. A conversation gives several examples if the chat template rewrites earlier turns."""
    return _join(record, renderer.encode(_render(record, renderer)))


def count_features(record: Dialogue, stats: ReadStats) -> None:
    """Count the record among those with reasoning, with tools, or with just a question and its answer in words."""
    messages, tools = messages_of(record), tools_of(record)
    has_reasoning = any(map(_has_reasoning, messages))
    has_tools = bool(tools) or any("tool_calls" in message for message in messages)
    roles = [message["role"] for message in messages if message["role"] != "system"]
    is_exchange = isinstance(record, Conversation) and roles == ["user", "assistant"]
    stats.features["reasoning"] += has_reasoning
    stats.features["tools"] += has_tools
    if is_exchange and not (has_reasoning or has_tools or messages[-1]["content"].lstrip().startswith(("{", "["))):
        stats.features["questions"] += 1
    for tool in tools:
        stats.tools[tool["function"]["name"]] += 1


def _batches(records: Iterable[RenderedRecord]) -> Iterator[list[RenderedRecord]]:
    batch: list[RenderedRecord] = []
    size = 0
    for record in records:
        batch.append(record)
        # The constant bounds the count of tiny records.
        size += 256 + sum(len(span.text) for sequence in record.sequences for span in sequence)
        if size >= BATCH_CHARS:
            yield batch
            batch = []
            size = 0
    yield batch


def _render_passage(record: Record, source: int) -> RenderedRecord:
    assert isinstance(record, Passage)
    return RenderedRecord(record, source, [[Span(record.text)]])


def _tokenize_passages(tokenizer: Tokenizer, batch: list[RenderedRecord]) -> list[Tokenized]:
    passages = [rendered.record for rendered in batch if isinstance(rendered.record, Passage)]
    all_ids = tokenizer.encode_batch([passage.text for passage in passages])
    for passage, ids in zip(passages, all_ids, strict=True):
        if passage.first:
            ids[:0] = tokenizer.start_of_text
        if passage.last:
            ids.append(tokenizer.end_of_text)
    return [(rendered, [TokenizedRecord(ids, b"", 0, 0)]) for rendered, ids in zip(batch, all_ids, strict=True)]


def _render_dialogue(renderer: Renderer, stats: ReadStats, record: Record, source: int) -> RenderedRecord:
    """Apply the chat template to a record, and count its features."""
    assert isinstance(record, Dialogue)
    if lost := what_is_lost(renderer.dialect, messages_of(record), tools_of(record)):
        raise TemplateTooNarrow(lost)
    sequences = _render(record, renderer)
    count_features(record, stats)
    return RenderedRecord(record, source, sequences)


def _has_reasoning(message: Message) -> bool:
    inline = INLINE_REASONING.match(message["content"])
    return "reasoning_content" in message or bool(message["role"] == "assistant" and inline and inline[1].strip())


def _render(record: Dialogue, renderer: Renderer) -> list[list[Span]]:
    """Return the texts to tokenize: two for a pair, and the prompt and then each step for a solution."""
    if isinstance(record, Conversation):
        return renderer.example_spans(record.messages, record.tools)
    if isinstance(record, Pair):
        return [renderer.joined_spans(record.prompt, side, record.tools) for side in (record.chosen, record.rejected)]
    if isinstance(record, Solution):
        return [renderer.prompt_spans(record.prompt), *([renderer.reply_span(f"{step}\n")] for step in record.steps)]
    return [renderer.prompt_spans(record.prompt, record.tools)]


def _tokenize_dialogues(renderer: Renderer, batch: list[RenderedRecord]) -> list[Tokenized]:
    encoded = iter(renderer.encode([sequence for rendered in batch for sequence in rendered.sequences]))
    return [(rendered, _join(rendered.record, [next(encoded) for _ in rendered.sequences])) for rendered in batch]


def _join(record: Record, encoded: list[Example]) -> list[TokenizedRecord]:
    """Put a record's examples together, from the tokens of the texts that `_render` gave."""
    if isinstance(record, Pair):
        return [_join_pair(*encoded)]
    if isinstance(record, Solution):
        return [_join_steps(encoded[0], encoded[1:], record.labels)]
    return [_single_sequence(example.input_ids, bytes(example.loss_mask)) for example in encoded]


def _single_sequence(ids: list[int], loss_mask: bytes) -> TokenizedRecord:
    prompt_len = len(loss_mask) - len(loss_mask.lstrip(b"\0"))
    return TokenizedRecord(ids, loss_mask, prompt_len, max_len=len(ids))


def _join_pair(chosen: Example, rejected: Example) -> TokenizedRecord:
    """Store the shared prompt once. It ends at the first token that is trained on or that differs."""
    first_trained = min(chosen.loss_mask.index(True), rejected.loss_mask.index(True))
    prompt_len = next((i for i in range(first_trained) if chosen.input_ids[i] != rejected.input_ids[i]), first_trained)
    ids = chosen.input_ids + rejected.input_ids[prompt_len:]
    loss_mask = bytes(chosen.loss_mask) + bytes(NEGATIVE | trained for trained in rejected.loss_mask[prompt_len:])
    return TokenizedRecord(ids, loss_mask, prompt_len, max_len=max(len(chosen.input_ids), len(rejected.input_ids)))


def _join_steps(prompt: Example, steps: list[Example], labels: list[bool]) -> TokenizedRecord:
    """Concatenate a prompt and its steps, and put each step's label on its last token."""
    ids = list(prompt.input_ids)
    loss_mask = bytes(len(prompt.input_ids))
    for step, is_correct in zip(steps, labels, strict=True):
        ids += step.input_ids
        loss_mask += bytes(len(step.input_ids) - 1) + bytes([TRAINED if is_correct else TRAINED | NEGATIVE])
    return _single_sequence(ids, loss_mask)
