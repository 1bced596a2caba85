"""Tokenize records: their token ids, their loss mask, and what the held-out split and packing need to know.

Records are tokenized a batch at a time, on every core, while the next batch is being read.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from ..base.errors import UserError
from ..text.messages import Message
from ..text.renderer import INLINE_REASONING, Example, Renderer, Span
from ..text.replacement import what_is_lost
from ..text.tokenizer import Tokenizer
from .fingerprints import Fingerprint, fingerprint, hash_text
from .reader import LocatedRecord, Reader
from .records import Conversation, Dialogue, Pair, Passage, Problem, Record, Solution, messages_of, tools_of
from .stats import ReadStats

BATCH_BYTES = 1 << 19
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
    num_bytes: int = 0  # The size of its text, which unlike the token count does not depend on the tokenizer.
    source: int = 0  # Which --data_path it comes from.
    content_hash: int = 0  # A hash of the whole record, for counting duplicates.
    fingerprint: Fingerprint = Fingerprint()


class PreparedRecord(NamedTuple):
    """A record that is ready to tokenize. The last four fields are copied to its TokenizedRecord."""

    record: Record
    sequences: list[list[Span]]  # The chat template's output; empty for plain text.
    num_bytes: int = 0
    source: int = 0
    content_hash: int = 0
    fingerprint: Fingerprint = Fingerprint()


def tokenize(reader: Reader, tokenizer: Tokenizer) -> Iterator[TokenizedRecord]:
    """Tokenize every record that the reader yields, in order."""
    if reader.stage == "pretrain":
        return _map_batches(partial(_tokenize_passages, tokenizer), map(_prepare_passage, reader))
    renderer = Renderer(tokenizer)
    return _map_batches(partial(_tokenize_dialogues, renderer), _prepare_dialogues(reader, renderer))


def tokenize_record(record: Dialogue, renderer: Renderer) -> list[TokenizedRecord]:
    """Tokenize one record. A conversation gives several examples if the chat template rewrites earlier turns."""
    return _tokenize_dialogues(renderer, [PreparedRecord(record, _render(record, renderer))])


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


def dialogue_bytes(messages: list[Message]) -> int:
    """Return a dialogue's size for the held-out split, in which even an empty message counts."""
    return sum(len(message["content"].encode()) + 1 for message in messages)


def _map_batches(
    tokenize_batch: Callable[[list[PreparedRecord]], list[TokenizedRecord]], records: Iterable[PreparedRecord]
) -> Iterator[TokenizedRecord]:
    """Tokenize in two threads, so that the cores have one batch to work on while Python unpacks the other."""
    with ThreadPoolExecutor(2) as pool:
        pending: deque[Future[list[TokenizedRecord]]] = deque()
        for batch in _batches(records):
            pending.append(pool.submit(tokenize_batch, batch))
            if len(pending) > 2:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _batches(records: Iterable[PreparedRecord]) -> Iterator[list[PreparedRecord]]:
    batch: list[PreparedRecord] = []
    size = 0
    for record in records:
        batch.append(record)
        rendered_size = sum(len(span.text) for sequence in record.sequences for span in sequence)
        size += 256 + (rendered_size or record.num_bytes)  # The constant bounds the count of tiny records.
        if size >= BATCH_BYTES:
            yield batch
            batch = []
            size = 0
    yield batch


def _prepare_passage(located: LocatedRecord) -> PreparedRecord:
    passage, _, source = located
    assert isinstance(passage, Passage)
    prints = fingerprint(passage)
    return PreparedRecord(passage, [], len(passage.text.encode()), source, prints.text_hash, prints)


def _tokenize_passages(tokenizer: Tokenizer, batch: list[PreparedRecord]) -> list[TokenizedRecord]:
    passages = [prepared.record for prepared in batch if isinstance(prepared.record, Passage)]
    all_ids = tokenizer.encode_batch([passage.text for passage in passages])
    tokenized = []
    for prepared, passage, ids in zip(batch, passages, all_ids, strict=True):
        if passage.first:
            ids[:0] = tokenizer.start_of_text
        if passage.last:
            ids.append(tokenizer.end_of_text)
        tokenized.append(TokenizedRecord(ids, b"", 0, 0, *prepared[2:]))
    return tokenized


def _prepare_dialogues(reader: Reader, renderer: Renderer) -> Iterator[PreparedRecord]:
    """Apply the chat template to each record, and count its features."""
    for record, location, source in reader:
        assert isinstance(record, Dialogue)
        messages = messages_of(record)
        if lost := what_is_lost(renderer.dialect, messages, tools_of(record)):
            raise TemplateTooNarrow(lost)
        try:
            sequences = _render(record, renderer)
        except UserError as error:
            reader.reject_template_error(location, error)
            continue
        count_features(record, reader.stats)
        content_hash = _hash_content(record, sequences)
        yield PreparedRecord(record, sequences, dialogue_bytes(messages), source, content_hash, fingerprint(record))


def _hash_content(record: Dialogue, sequences: list[list[Span]]) -> int:
    """Return a hash of the rendered text, and of the labels or answers that the text does not show."""
    text = "\0".join(span.text for sequence in sequences for span in sequence)
    targets = record.labels if isinstance(record, Solution) else record.answers if isinstance(record, Problem) else []
    return hash_text(text + repr(targets))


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


def _tokenize_dialogues(renderer: Renderer, batch: list[PreparedRecord]) -> list[TokenizedRecord]:
    all_examples = iter(renderer.encode([sequence for prepared in batch for sequence in prepared.sequences]))
    tokenized = []
    for record, sequences, num_bytes, source, content_hash, prints in batch:
        examples = [next(all_examples) for _ in sequences]
        if isinstance(record, Pair):
            parts = [_join_pair(*examples)]
        elif isinstance(record, Solution):
            parts = [_join_steps(examples[0], examples[1:], record.labels)]
        else:
            parts = [_single_sequence(example.input_ids, bytes(example.loss_mask)) for example in examples]
        for number, part in enumerate(parts):
            # The XOR keeps the examples of one conversation from counting as duplicates of each other.
            tokenized.append(TokenizedRecord(*part[:4], num_bytes, source, content_hash ^ number, prints))
    return tokenized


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
