"""Batched generation. Sequences join and leave the batch between steps, so a short one never waits for a long one."""

import random
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from ..device.errors import UserError
from ..device.kernels import few_rows_linear
from ..device.replay import Replayer
from .cache import KVCache
from .config import TASK_NAMES
from .context import check_prompt
from .folder import LanguageModel
from .sampling import Sampling, next_tokens, token_log_probs
from .stepping import Stepper
from .streaming import TextStream

PREFILL_CHUNK = 512  # A long prompt is read this many tokens at a time, which bounds the memory of its attention.
PREFILL_TOKENS = 2048  # Short ones are read together, up to this many.
IDLE_CACHE_BYTES = 1 << 28


@dataclass(eq=False)
class Completion:
    """One sequence, filled in as it is generated."""

    prompt: list[int]
    sampling: Sampling
    rng: random.Random  # Its own, so that a seed gives the same text whatever else is in the batch.
    stream: TextStream
    ids: list[int] = field(default_factory=list)  # The sampled tokens, with the one that ended them.
    log_probs: list[float] = field(default_factory=list)  # Beside `ids`, if the decoder records them.
    text: str = ""
    latest: str = ""  # What the last step added to `text`.
    finish: Literal["stop", "length"] | None = None
    lingers: bool = False  # Keeps its row when it has finished, until it is removed or another goes on from it.
    cached: int = 0  # How many of its tokens the cache holds.

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.ids)


class Decoder:
    """`running[i]` owns row i of the cache, which holds all of its tokens but the last."""

    def __init__(self, model: LanguageModel, max_rows: int = 64, record_log_probs: bool = False) -> None:
        if model.transformer.config.task != "text":
            raise UserError(f"This is {TASK_NAMES[model.transformer.config.task]}, which scores text and writes none.")
        self.model, self.max_rows, self._records = model, max_rows, record_log_probs
        self.waiting: deque[Completion] = deque()
        self.running: list[Completion] = []
        self._runtime, self._transformer = model.runtime, model.transformer
        # Half precision would round log-probabilities by several percent.
        self._head = model.transformer.head.data.float() if record_log_probs else model.transformer.head.data
        self._cache = KVCache(model.transformer.config, model.runtime.device, model.runtime.dtype)
        # Routing to experts reads counts back from the device, which a recording cannot do.
        self._replay = Replayer(model.runtime.device, enabled=not model.transformer.config.num_experts)
        is_plain = model.runtime.dtype == torch.float32 and not model.transformer.config.num_experts
        self._stepper = Stepper(model.transformer) if is_plain and not model.runtime.is_accelerator else None

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    @property
    def can_admit(self) -> bool:
        return bool(self.waiting) and len(self.running) < self.max_rows

    def add(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        stop: Sequence[str] = (),
        draw: int = 0,
        after: Completion | None = None,
    ) -> Completion:
        """Queue a prompt. Completions with one seed and different `draw`s are independent samples.

        A prompt that goes on from the lingering completion `after` takes over its row, so only what is new is read.
        """
        rng = random.Random(None if sampling.seed is None else f"{sampling.seed}/{draw}")
        completion = Completion(check_prompt(self.model, list(prompt)), sampling, rng, TextStream(stop))
        if after:
            self.running[self.running.index(after)], completion.cached = completion, after.cached
        else:
            self.waiting.append(completion)
        return completion

    @torch.no_grad()
    def remove(self, completion: Completion) -> None:
        """Free a completion's place. The last row moves into it, so the batch has no holes."""
        if completion in self.waiting:
            self.waiting.remove(completion)
        elif completion in self.running:
            row, last = self.running.index(completion), self.running.pop()
            if last is not completion:
                self._cache.copy_row(len(self.running), row, last.cached)
                self.running[row] = last

    @torch.no_grad()
    def admit(self) -> None:
        """Read the prompt that has waited longest into the cache."""
        self.running.append(self.waiting.popleft())
        self._prefill()

    def shrink(self) -> None:
        """When idle, give back a cache that a long prompt or a large batch has made big."""
        if not self.running and self._cache.block.nbytes > IDLE_CACHE_BYTES:
            self._cache = KVCache(self._transformer.config, self._runtime.device, self._runtime.dtype)
            self._replay.forget()

    @torch.no_grad()
    def step(self) -> list[Completion]:
        """Admit what fits, and give every running completion one more token. Returns those completions."""
        while self.can_admit:
            self.running.append(self.waiting.popleft())
        self._prefill()
        batch = list(self.running)
        for completion, token in zip(batch, self._sample(self._decode()), strict=True):
            self._append(completion, token)
        for completion in batch:
            if completion.finish and not completion.lingers:
                self.remove(completion)
        return batch

    def _prefill(self) -> None:
        """Read all but the last token of each new prompt. One that is there several times is read once, and copied."""
        behind = [row for row, completion in enumerate(self.running) if completion.cached < completion.length - 1]
        if not behind:
            return
        self._reserve(max(completion.length for completion in self.running))
        readers: dict[tuple[int, ...], int] = {}
        for row in sorted(range(len(self.running)), key=lambda row: -self.running[row].cached):
            readers.setdefault(tuple(self.running[row].prompt), row)
        sources = {row: readers[tuple(self.running[row].prompt)] for row in behind}
        while rows := [row for row in behind if sources[row] == row and self._unread(row)]:
            self._read(sorted(rows, key=self._unread, reverse=True))
        for row, source in sources.items():
            if source != row:
                self.running[row].cached = len(self.running[row].prompt) - 1
                self._cache.copy_row(source, row, self.running[row].cached)

    def _unread(self, row: int) -> int:
        return len(self.running[row].prompt) - 1 - self.running[row].cached

    def _read(self, rows: list[int]) -> None:
        """A chunk of the first of these rows, which has the most to read, and of those that have nearly as much."""
        most = min(self._unread(rows[0]), PREFILL_CHUNK)
        width = self._runtime.round_up(most)  # What padding leaves in the cache is overwritten unread.
        rows = [row for row in rows if 2 * self._unread(row) > most][: PREFILL_TOKENS // width]
        places = rows + rows[-1:] * (self._runtime.round_up(len(rows)) - len(rows))
        padded, device = [self.running[row] for row in places], self._runtime.device
        ids = [(c.prompt[c.cached : c.cached + width] + [0] * width)[:width] for c in padded]
        inputs = torch.tensor([ids, [list(range(c.cached, c.cached + width)) for c in padded]], device=device)
        self._forward(inputs, self._reserve(max(c.cached for c in padded) + width), torch.tensor(places, device=device))
        for row in rows:
            self.running[row].cached += min(width, self._unread(row))

    def _decode(self) -> Tensor:
        """The logits that follow each running completion. On an accelerator, some rows of padding follow."""
        rows, window = self._runtime.round_up(len(self.running)), self._reserve(max(c.length for c in self.running))
        newest = [((c.ids or c.prompt)[-1], c.length - 1) for c in self.running] + [(0, 0)] * (rows - len(self.running))
        inputs = torch.tensor(newest).T.unsqueeze(-1).to(self._runtime.device)

        def logits(inputs: Tensor) -> Tensor:
            ids, positions = inputs
            cache = self._cache.block[:, :, :rows, :, :window]
            hidden = self._stepper(ids, positions, cache) if self._stepper else self._forward(inputs, window)[:, 0]
            return few_rows_linear(hidden.to(self._head.dtype), self._head).float()

        # An embedding table may have rows to spare, which stand for no token.
        return self._replay((rows, window), logits, inputs)[:, : len(self.model.tokenizer)]

    def _forward(self, inputs: Tensor, window: int, rows: Tensor | None = None) -> Tensor:
        ids, positions = inputs
        with self._runtime.autocast(enabled=self._transformer.dtype != self._runtime.dtype):
            hidden: Tensor = self._transformer(ids, self._cache.attention(positions, window, rows), positions).hidden
        return hidden

    def _reserve(self, length: int) -> int:
        """Make room for the running completions, and return how many positions to attend over."""
        window = self._runtime.round_up(max(length, 256) if self._runtime.is_accelerator else length)
        if self._cache.reserve(len(self.running), window):
            self._replay.forget()
        return window

    def _sample(self, logits: Tensor) -> list[int]:
        groups: dict[Sampling, list[int]] = defaultdict(list)
        for row, completion in enumerate(self.running):
            groups[completion.sampling].append(row)
        tokens: dict[int, int] = {}
        for sampling, rows in groups.items():
            members, padding = [self.running[row] for row in rows], self._runtime.round_up(len(rows)) - len(rows)
            own = logits if len(groups) == 1 else logits[rows + [0] * padding]
            seen = [c.prompt + c.ids for c in members] if sampling.repetition_penalty != 1 else []
            chosen = next_tokens(own, sampling, seen, [c.rng.random() for c in members] + [0.0] * padding)
            if self._records:
                log_probs = token_log_probs(own, chosen, sampling.temperature).tolist()
                for member, value in zip(members, log_probs, strict=False):
                    member.log_probs.append(value)
            tokens.update(zip(rows, chosen.tolist(), strict=False))
        return [tokens[row] for row in range(len(self.running))]

    def _append(self, completion: Completion, token: int) -> None:
        completion.cached = completion.length
        completion.ids.append(token)
        ended = token in self.model.tokenizer.stop_ids
        full = len(completion.ids) >= completion.sampling.max_new_tokens or completion.length >= self.model.context
        completion.latest = completion.stream.feed(self.model.tokenizer.token_bytes[token], last=ended or full)
        completion.text += completion.latest
        if ended or completion.stream.stopped:
            completion.finish = "stop"
        elif full:
            completion.finish = "length"


def generate(model: LanguageModel, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[Completion]:
    """Complete every prompt, in one batch."""
    decoder = Decoder(model)
    completions = [decoder.add(prompt, sampling, draw=index) for index, prompt in enumerate(prompts)]
    while decoder.busy:
        decoder.step()
    return completions


def stream(model: LanguageModel, prompt: Sequence[int], sampling: Sampling) -> Iterator[Completion]:
    """Complete one prompt, yielding it after each token."""
    decoder = Decoder(model)
    decoder.add(prompt, sampling)
    while decoder.busy:
        yield from decoder.step()
