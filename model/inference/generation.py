"""Continuous batching: sequences join and leave the batch between steps, so a short one never waits for a long one."""

from collections import deque
from collections.abc import Iterator, Sequence

from ...device.errors import UserError
from ..config import TASK_NAMES
from ..io.folder import LanguageModel
from .completion import Completion, TokenOptions
from .runner import new_runner
from .sampler import Sampler
from .sampling import Sampling

PREFILL_CHUNK = 512  # A long prompt is prefilled this many tokens at a time, which bounds its attention's memory.
PREFILL_TOKENS = 2048  # Short prompts are prefilled together, up to this many tokens.
MAX_BATCH_ROWS = 256  # When all the prompts are known ahead, this many are decoded at once if memory allows.
MIN_SHARED_FRACTION = 0.1  # A prefix that saves less of the prompts' tokens is not worth giving up fused attention.


class Decoder:
    """The scheduler. `running[i]` owns row i of the KV cache, which holds all of its tokens but the last."""

    def __init__(
        self, model: LanguageModel, max_rows: int = 64, record_log_probs: bool = False, use_graphs: bool = True
    ) -> None:
        if model.transformer.config.task != "text":
            raise UserError(f"This is {TASK_NAMES[model.transformer.config.task]}, which scores text and writes none.")
        self.model = model
        self.max_rows = max_rows
        self.runner = new_runner(model, float32_logits=record_log_probs, use_graphs=use_graphs)
        self.waiting: deque[Completion] = deque()
        self.running: list[Completion] = []
        self._records_log_probs = record_log_probs
        self._prefix: list[int] = []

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
        options: TokenOptions | None = None,
    ) -> Completion:
        """Queue a prompt. Completions with one seed and different `draw`s are independent samples.

        A prompt that continues the finished completion `after` takes over its row, and prefills only new tokens.
        """
        completion = Completion.begin(self.model, prompt, sampling, stop, draw, options)
        if self._prefix:
            assert completion.prompt[:-1][: len(self._prefix)] == self._prefix, "The prompt lacks the shared prefix."
            completion.cached = len(self._prefix)
        if after:
            completion.cached = after.cached
            self.running[self.running.index(after)] = completion
        else:
            self.waiting.append(completion)
        return completion

    def plan_batch(self) -> None:
        """Prepare to decode the waiting prompts as fast as possible. Call this once, before the first step.

        What they all begin with is computed once, so any prompt that is added later must continue one of them.
        """
        if len(self.waiting) < 2:
            return
        if self.runner.can_share_prefix:
            self._prefix = _shared_prefix([completion.prompt for completion in self.waiting])
        if self._prefix:
            self.runner.share_prefix(self._prefix, PREFILL_CHUNK)
        for completion in self.waiting:
            completion.cached = len(self._prefix)
        # Prompts of like length need little padding. The longest go first, so that they never hold up the end.
        self.waiting = deque(sorted(self.waiting, key=lambda completion: -completion.length))
        longest = max(completion.length + completion.sampling.max_new_tokens for completion in self.waiting)
        self.max_rows = min(MAX_BATCH_ROWS, self.runner.rows_that_fit(min(longest, self.model.context)))

    def remove(self, completion: Completion) -> None:
        """Free a completion's row. The last row moves into it, so the batch has no holes."""
        if completion in self.running:
            row = self.running.index(completion)
            last = self.running.pop()
            if last is not completion:
                self.runner.copy_row(len(self.running), row, last.cached)
                self.running[row] = last
        elif completion in self.waiting:
            self.waiting.remove(completion)

    def admit(self) -> None:
        """Prefill the prompt that has waited longest."""
        self.running.append(self.waiting.popleft())
        self._prefill()

    def shrink(self) -> None:
        """Free a large KV cache, if nothing is running."""
        if not self.running:
            self.runner.shrink()

    def step(self) -> list[Completion]:
        """Admit what fits, give every running completion one more token, and return those completions."""
        while self.can_admit:
            self.running.append(self.waiting.popleft())
        self._prefill()
        batch = list(self.running)
        sampler = Sampler(self.model, batch, self._records_log_probs)
        last_tokens = [(completion.ids or completion.prompt)[-1] for completion in batch]
        logits = self.runner.decode(last_tokens, [completion.length - 1 for completion in batch])
        sampler.sample(logits)
        for completion in batch:
            if completion.finish and not completion.keep_cache:
                self.remove(completion)
        return batch

    def _prefill(self) -> None:
        """Prefill all but the last token of each new prompt. A repeated prompt is computed once, and then copied."""
        new_rows = [row for row, completion in enumerate(self.running) if completion.cached < completion.length - 1]
        if not new_rows:
            return
        self.runner.reserve(len(self.running), max(completion.length for completion in self.running))
        row_of_prompt: dict[tuple[int, ...], int] = {}
        candidates = range(len(self.running)) if self.runner.can_rewind else new_rows
        for row in sorted(candidates, key=lambda row: -self.running[row].cached):
            row_of_prompt.setdefault(tuple(self.running[row].prompt), row)
        sources = {row: row_of_prompt[tuple(self.running[row].prompt)] for row in new_rows}
        while rows := [row for row in new_rows if sources[row] == row and self._tokens_to_prefill(row)]:
            self._prefill_chunk(sorted(rows, key=self._tokens_to_prefill, reverse=True))
        for row, source in sources.items():
            if source != row:
                self.running[row].cached = len(self.running[row].prompt) - 1
                self.runner.copy_row(source, row, self.running[row].cached)

    def _tokens_to_prefill(self, row: int) -> int:
        """Return how many of the row's prompt tokens have yet to be prefilled."""
        return len(self.running[row].prompt) - 1 - self.running[row].cached

    def _prefill_chunk(self, rows: list[int]) -> None:
        """Prefill a chunk of the first row, which has the most tokens left, and of the rows with nearly as many."""
        longest = min(self._tokens_to_prefill(rows[0]), PREFILL_CHUNK)
        max_rows = PREFILL_TOKENS // self.model.runtime.round_up(longest)
        rows = [row for row in rows if 2 * self._tokens_to_prefill(row) > longest][:max_rows]
        completions = [self.running[row] for row in rows]
        chunks = [each.prompt[each.cached : min(each.cached + longest, len(each.prompt) - 1)] for each in completions]
        self.runner.prefill(rows, chunks, [each.cached for each in completions])
        for completion, chunk in zip(completions, chunks, strict=True):
            completion.cached += len(chunk)


def _shared_prefix(prompts: list[list[int]]) -> list[int]:
    """Return the tokens that all prompts begin with, or none if they are few. Each prompt keeps its last token."""
    first, last = min(prompts), max(prompts)  # All the others sort between these two, so they share as much.
    most = min(map(len, prompts)) - 1
    length = next((index for index in range(most) if first[index] != last[index]), most)
    saved = length * (len(prompts) - 1)
    return first[:length] if saved >= MIN_SHARED_FRACTION * sum(map(len, prompts)) else []


def generate(model: LanguageModel, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[Completion]:
    """Complete every prompt, in one batch. What they all begin with is computed once."""
    decoder = Decoder(model)
    completions = [decoder.add(prompt, sampling, draw=index) for index, prompt in enumerate(prompts)]
    decoder.plan_batch()
    while decoder.busy:
        decoder.step()
    return completions


def stream(
    model: LanguageModel, prompt: Sequence[int], sampling: Sampling, options: TokenOptions | None = None
) -> Iterator[Completion]:
    """Complete one prompt, yielding it after each token."""
    decoder = Decoder(model)
    decoder.add(prompt, sampling, options=options)
    while decoder.busy:
        yield from decoder.step()
