"""Pack tokens into rows of one length, so that almost no position is padding."""

import math
from array import array
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
import torch
from numpy.typing import NDArray

from ..device.kernels.cross_entropy import IGNORED
from ..model.batching.batch import Batch
from ..text.dialect import ANSWER, QUESTION, RESULT, TOOLS, calling
from ..text.messages import Message
from ..text.renderer import Renderer
from ..text.tokenizer import Tokenizer
from .cache import Tokens
from .labeled import is_cut_alike, lost_tokens
from .tokenizing import TokenizedRecord

# A window is a conversation's first `head_len` tokens, and what follows the next `skipped` ones.
WINDOW = np.dtype([(name, "i") for name in ("head_len", "skipped", "prompt_len", "length", "max_len")])
CONTEXT_SHARE = 0.25  # A window may spend this much of its room on turns that the window before it trains.


@dataclass(frozen=True)
class Part:
    """Some of the records in a token cache, or windows of them."""

    tokens: Tokens
    numbers: NDArray[np.int64]  # Their positions in the cache's index.
    windows: NDArray[np.void] | None = None  # One for each number. None if every record is whole.

    @classmethod
    def whole(cls, tokens: Tokens) -> "Part":
        return cls(tokens, np.arange(len(tokens.index)))

    def __len__(self) -> int:
        return len(self.numbers)

    def select(self, which: np.ndarray | slice) -> "Part":
        return Part(self.tokens, self.numbers[which], None if self.windows is None else self.windows[which])

    def reachable(self, length: int) -> "Part":
        """Return the records whose first trained token is within this sequence length."""
        return self.select(self["prompt_len"] < length)

    def sample(self, count: int) -> "Part":
        """Return up to `count` of the records, chosen at random but alike in every run."""
        return self.select(np.random.default_rng(0).choice(len(self), min(count, len(self)), replace=False))

    def __getitem__(self, column: str) -> np.ndarray:
        if self.windows is not None and column in (WINDOW.names or ()):
            return self.windows[column]
        return (
            np.zeros(len(self), int) if column in ("head_len", "skipped") else self.tokens.index[column][self.numbers]
        )

    def common_prefix_len(self) -> int:
        """Return how many tokens begin every record alike, short of the first position that predicts a label."""
        starts, head_lens, skipped = self["start"], self["head_len"], self["skipped"]
        limit = int(self["prompt_len"].min()) - 1 if len(self) else 0
        for offset in range(limit):
            column = self.tokens.ids[starts + offset + skipped * (offset >= head_lens)]
            if (column != column[0]).any():
                return offset
        return max(0, limit)

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return one record's ids and loss mask."""
        entry = self.tokens.index[self.numbers[index]]
        span = slice(entry["start"], entry["start"] + entry["length"])
        ids, loss_mask = self.tokens.ids[span], self.tokens.loss_mask[span]
        if self.windows is None:
            return ids, loss_mask
        head_len, skipped, prompt_len, length, _ = self.windows[index].item()
        ids = np.concatenate([ids[:head_len], ids[head_len + skipped : length + skipped]])
        return ids, np.concatenate([np.zeros(prompt_len, np.uint8), loss_mask[prompt_len + skipped : length + skipped]])

    def records(self, indices: Iterable[int] | None = None) -> list[TokenizedRecord]:
        """Read these records from the cache, or all of them."""
        records = []
        for index in range(len(self)) if indices is None else indices:
            entry = self.tokens.index[self.numbers[index]] if self.windows is None else self.windows[index]
            ids, mask = self.read(index)
            records.append(
                TokenizedRecord(ids.tolist(), mask.tobytes(), int(entry["prompt_len"]), int(entry["max_len"]))
            )
        return records


class TextRows:
    """Passages concatenated into one stream, and cut every `length` tokens. Every token is a label exactly once."""

    def __init__(self, part: Part, length: int, end_of_text: int) -> None:
        self.length = length
        self._ids = part.tokens.ids
        self._end_of_text = end_of_text
        self._cache_starts = part["start"]
        self._stream_starts = np.concatenate([[0], part["length"].cumsum(dtype=np.int64)])
        self.tokens = int(self._stream_starts[-1])
        self.num_records = len(part)

    def __len__(self) -> int:
        return math.ceil(self.tokens / self.length)

    def batch(self, rows: Sequence[int], shifts: Sequence[int] | None = None) -> Batch:
        """Return these rows. A shift moves a row along the stream, whose end then continues with its start."""
        # Each row begins one token early, since its first input is the token before its first label.
        positions = np.asarray(rows)[:, None] * self.length + np.arange(-1, self.length)
        is_token = positions[:, 1:] < self.tokens
        positions = positions.clip(max=self.tokens - 1)
        if shifts is not None:
            positions = positions + np.asarray(shifts)[:, None]
        in_stream = positions % self.tokens
        record = self._record_at(in_stream)
        in_cache = self._cache_starts[record] + in_stream - self._stream_starts[record]
        ids = np.where(positions < 0, self._end_of_text, self._ids[in_cache].astype(np.int64))
        return Batch(
            input_ids=torch.from_numpy(ids[:, :-1].copy()),
            labels=torch.from_numpy(np.where(is_token, ids[:, 1:], IGNORED)),
            sequence_ids=torch.from_numpy(is_token.astype(np.int64)),
            isolated=False,
        )

    def record_indices(self, rows: Sequence[int]) -> NDArray[np.int64]:
        """Return which record the label at each position of these rows belongs to."""
        positions = np.asarray(rows)[:, None] * self.length + np.arange(self.length)
        return self._record_at(positions.clip(max=self.tokens - 1))

    def _record_at(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        records: NDArray[np.int64] = self._stream_starts.searchsorted(positions, side="right") - 1
        return records


class ChatRows:
    """Whole conversations packed side by side. One that is longer than `seq_len` is truncated.

    With a `prefix_len`, that many tokens begin every conversation alike. A batch then holds them once, and its rows
    hold only the rest of each conversation, up to the position that predicts its last label.
    """

    def __init__(self, part: Part, seq_len: int, seed: int, prefix_len: int = 0) -> None:
        self.part = part
        self.prefix_len = prefix_len
        self.length = seq_len - prefix_len
        ends = part["length"].clip(max=seq_len)
        if prefix_len:
            ends = _ends_of_last_labels(part, ends)
        num_targets = ends - prefix_len - 1
        lengths = num_targets if prefix_len else ends
        order = np.random.default_rng(seed).permutation(len(part))
        # The long ones are placed first, longest first, and the rest fill the gaps in random order. Sorting them all
        # would pack no tighter, and would fill rows with conversations of one kind.
        order = order[np.argsort(np.where(lengths > self.length // 3, -lengths, 0)[order], kind="stable")]
        rows = np.asarray(best_fit(lengths[order].data, self.length), dtype=np.int64)
        self.order = order[np.argsort(rows, kind="stable")]  # Where each packed record is in `part`.
        self._lengths = lengths[self.order]
        self._num_targets = num_targets[self.order]
        self._first_record_of_row = np.concatenate([[0], np.bincount(rows).cumsum()])
        self.tokens = int(lengths.sum())
        self.num_records = len(part)

    def __len__(self) -> int:
        return len(self._first_record_of_row) - 1

    def batch(self, rows: Sequence[int]) -> Batch:
        ids, sequence_ids, position_ids = np.zeros((3, len(rows), self.length), dtype=np.int64)
        labels = np.full_like(ids, IGNORED)
        for index, row in enumerate(rows):
            end = 0
            for sequence_id, record in enumerate(range(*self._first_record_of_row[row : row + 2]), start=1):
                length, num_targets = self._lengths[record], self._num_targets[record]
                record_ids, loss_mask = self.part.read(self.order[record])
                start = end
                end = start + length
                ids[index, start:end] = record_ids[self.prefix_len : self.prefix_len + length]
                sequence_ids[index, start:end] = sequence_id
                position_ids[index, start:end] = range(self.prefix_len, self.prefix_len + length)
                targets = slice(self.prefix_len + 1, self.prefix_len + 1 + num_targets)
                target_ids = record_ids[targets].astype(np.int64)
                labels[index, start : start + num_targets] = np.where(loss_mask[targets], target_ids, IGNORED)
        batch = Batch(torch.from_numpy(ids), torch.from_numpy(labels), torch.from_numpy(sequence_ids), isolated=True)
        if not self.prefix_len:
            return batch
        prefix_ids = self.part.read(0)[0][: self.prefix_len].astype(np.int64)
        return replace(batch, prefix_ids=torch.from_numpy(prefix_ids), position_ids=torch.from_numpy(position_ids))

    def record_indices(self, rows: Sequence[int]) -> NDArray[np.int64]:
        """Return which record each position of these rows belongs to. Padding is given to the row's first."""
        sequence_ids = self.batch(rows).sequence_ids.numpy()
        indices: NDArray[np.int64] = self._first_record_of_row[np.asarray(rows), None] + (sequence_ids - 1).clip(min=0)
        return indices


Rows = TextRows | ChatRows


def cut_long_records(part: Part, seq_len: int, stage: str, tokenizer: Tokenizer) -> Part:
    """Cut the conversations that are too long into windows, and drop the pairs that truncation makes identical."""
    long = np.flatnonzero(part["max_len"] > seq_len).tolist()
    if stage == "dpo":
        alike = [index for index in long if is_cut_alike(part.records([index])[0], seq_len)]
        return part.select(np.delete(np.arange(len(part)), alike))
    if stage != "sft" or not long:
        return part
    find_turns = TurnFinder(Renderer(tokenizer), has_tools=bool(part.tokens.stats.features.get("tools")))
    cut = {}
    for index in long:
        ids, loss_mask = part.read(index)
        if len(turns := find_turns(ids)) > 1 and turns[0] < seq_len:
            cut[index] = list(_windows(loss_mask, turns, seq_len))
    counts = np.ones(len(part), int)
    counts[list(cut)] = [len(each) for each in cut.values()]
    repeated = part.select(np.arange(len(part)).repeat(counts))
    windows = np.zeros(len(repeated), WINDOW)
    for name in ("prompt_len", "length", "max_len"):
        windows[name] = repeated[name]
    for end, each in zip(counts.cumsum()[list(cut)], cut.values(), strict=True):
        windows[end - len(each) : end] = each
    return replace(repeated, windows=windows)


def length_findings(whole: Part, cut: Part, seq_len: int, stage: str) -> dict[str, int]:
    """Count what the sequence length does to a part, given what `cut_long_records` made of it."""
    limit = f"--max_seq_len {seq_len}"
    prompt_lens, is_long = cut["prompt_len"], cut["max_len"] > seq_len
    findings = {f"skipped because the prompt fills {limit}": int((prompt_lens >= seq_len).sum())}
    if stage == "dpo":
        findings[f"skipped because both replies are the same up to {limit}"] = len(whole) - len(cut)
    if stage == "sft":
        is_window = cut["length"] < cut.tokens.index["length"][cut.numbers]
        findings[f"cut between turns into windows of {limit}"] = len(np.unique(cut.numbers[is_window]))
    findings[f"truncated at {limit}"] = int((is_long & (prompt_lens < seq_len)).sum())
    if stage in ("sft", "dpo"):
        lost = (lost_tokens(cut.read(each)[1], prompt_lens[each], seq_len) for each in np.flatnonzero(is_long).tolist())
        findings[f"tokens of replies lost to {limit}"] = sum(lost)
    return findings


class TurnFinder:
    """Finds where the user's turns begin in a conversation's ids, by the tokens that the template opens them with."""

    def __init__(self, renderer: Renderer, has_tools: bool) -> None:
        self._renderer = renderer
        self._tools = TOOLS if has_tools else []
        self._opening = self._opening_of(ANSWER, QUESTION)
        # Some templates write a tool's result as a turn of the user's, with a mark after its opening.
        result = self._opening_of(calling(1), RESULT) if has_tools else []
        self._result_opening = result if result != self._opening else []
        # Some write the system prompt or the tools inside the first turn, which every window must then keep.
        system: list[Message] = [{"role": "system", "content": "probe_system"}] * renderer.dialect.supports_system
        ids = renderer.prompt([*system, QUESTION], self._tools)
        first_turn = renderer.tokenizer.decode(ids[min(_find(np.array(ids), self._opening), default=len(ids)) :])
        self._turns_in_head = int("probe_system" in first_turn or "probe_tool" in first_turn)

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        turns = set(_find(ids, self._opening)) - set(_find(ids, self._result_opening))
        return np.array(sorted(turns)[self._turns_in_head :])

    def _opening_of(self, reply: Message, message: Message) -> list[int]:
        """Return the ids before a message's text, from the first control token after the reply, or else its stop."""
        tokenizer = self._renderer.tokenizer
        prompts = [self._renderer.prompt([QUESTION, reply, {**message, "content": text}], self._tools) for text in "a1"]
        shared = [first for first, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*prompts, strict=False))]
        stop = max((index for index, token in enumerate(shared) if token in tokenizer.stop_ids), default=len(shared))
        control = set(tokenizer.control.values())
        return shared[next((index for index in range(stop + 1, len(shared)) if shared[index] in control), stop) :]


def _find(ids: np.ndarray, pattern: list[int]) -> list[int]:
    """Return each position at which the pattern begins."""
    starts = np.flatnonzero(ids == pattern[0]).tolist() if pattern else []
    return [start for start in starts if ids[start : start + len(pattern)].tolist() == pattern]


def _windows(loss_mask: np.ndarray, turns: np.ndarray, seq_len: int) -> Iterator[tuple[int, ...]]:
    """Yield windows that train every reply once. Each has all that precedes the turns, and then some whole turns.

    A window is longer than `seq_len` only if a single turn is.
    """
    head_len = turns[0]
    room = context = seq_len - head_len
    # In some templates the token that opens a turn is also the one with which the reply before it stops.
    ends = np.append(turns[1:] + loss_mask[turns[1:]], len(loss_mask))
    trained = np.flatnonzero(loss_mask)
    while len(trained):
        turn = ends.searchsorted(trained[0], side="right")
        start = turns[min(turn, turns.searchsorted(max(turns[turn] - context, ends[turn] - room)))]
        end = ends[max(turn, ends.searchsorted(start + room, side="right") - 1)]
        skipped = start - head_len
        yield head_len, skipped, trained[0] - skipped, end - skipped, end - skipped
        trained = trained[trained.searchsorted(end) :]
        context = room * CONTEXT_SHARE


def _ends_of_last_labels(part: Part, ends: np.ndarray) -> np.ndarray:
    """Shorten each record to end with its last trained token. What a template writes after that teaches nothing."""
    starts = part["start"] + part["skipped"]
    prompt_lens = part["prompt_len"]
    ends = ends.copy()
    remaining = np.arange(len(part))
    while len(remaining):
        is_untrained = part.tokens.loss_mask[starts[remaining] + ends[remaining] - 1] == 0
        remaining = remaining[is_untrained & (ends[remaining] > prompt_lens[remaining])]
        ends[remaining] -= 1
    return ends


def best_fit(lengths: Iterable[int], capacity: int) -> Sequence[int]:
    """Put each item into the fullest row that has room for it. Return the row of each item."""
    rows = array("i")
    num_rows = 0
    with_room: dict[int, list[int]] = defaultdict(list)  # The rows, by the number of free positions in them.
    rooms: list[int] = []  # The keys of `with_room` that have rows, sorted.
    for length in lengths:
        place = bisect_left(rooms, length)
        if place < len(rooms):
            room = rooms[place]
            row = with_room[room].pop()
            if not with_room[room]:
                del rooms[place]
        else:
            room = capacity
            row = num_rows
            num_rows += 1
        rows.append(row)
        if not with_room[room - length]:
            insort(rooms, room - length)
        with_room[room - length].append(row)
    return rows
