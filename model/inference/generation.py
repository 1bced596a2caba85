"""Continuous batching: sequences join and leave the batch between steps, so a short one never waits for a long one."""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from ...base.errors import UserError
from ...formats.config import TASK_NAMES
from ..language_model import LanguageModel
from .completion import Completion, TokenOptions
from .labels import label_constraint
from .prefill import PREFILL_CHUNK, Prefiller
from .sampler import Sampler
from .sampling import Sampling

CPU_TOKENS_BETWEEN_STEPS = 64  # A CPU reads this many tokens of a prompt in the time of a few decoding steps.
MAX_BATCH_ROWS = 256  # When all the prompts are known ahead, this many are decoded at once if memory allows.
MIN_SHARED_FRACTION = 0.1  # A prefix that saves less of the prompts' tokens is not worth giving up fused attention.


class Scheduler:
    """The scheduler. `running[i]` owns row i of the KV cache, which holds all of its tokens but the last.

    `step` does everything that is due. A server calls `admit`, `prefill_chunk` and `decode` by turns instead, so that a
    long prompt does not hold up the other replies.
    """

    def __init__(
        self, model: LanguageModel, max_rows: int = 64, record_log_probs: bool = False, use_graphs: bool = True
    ) -> None:
        if model.backbone.config.task != "text":
            raise UserError(f"This is {TASK_NAMES[model.backbone.config.task]}, which scores text and writes none.")
        self.model = model
        self.max_rows = max_rows
        self.runner = model.runner(model.backbone, model.runtime, len(model.tokenizer), record_log_probs, use_graphs)
        self.waiting: deque[Completion] = deque()
        self.running: list[Completion] = []
        self._records_log_probs = record_log_probs
        self._prefix: list[int] = []
        self._prefiller = Prefiller(model, self.runner, self.running)
        self._tokens_between_steps = PREFILL_CHUNK if model.runtime.is_accelerator else CPU_TOKENS_BETWEEN_STEPS
        self._prefilled_since_step = 0

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    @property
    def can_admit(self) -> bool:
        return bool(self.waiting) and len(self.running) < self.max_rows

    @property
    def due_for_prefill(self) -> Completion | None:
        """Return the prompt to read next, which is the nearest to its end. Return None if it is time to decode."""
        unread = [completion for completion in self.running if completion.unread]
        if len(unread) < len(self.running) and self._prefilled_since_step >= self._tokens_between_steps:
            return None
        return min(unread, key=lambda completion: completion.unread, default=None)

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
        self._prefiller.prefix_cache = None  # It keeps whole rows, and these may lack their shared prefix.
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
        """Give a row of the KV cache to the prompt that has waited longest."""
        completion = self.waiting[0]
        self.runner.reserve(len(self.running) + 1, completion.length)
        self.running.append(self.waiting.popleft())

    def prefill_chunk(self, completion: Completion) -> None:
        """Read some more of a running prompt. The chunk is short if other replies are waiting for their next token."""
        others_wait = any(not other.unread for other in self.running)
        max_tokens = self._tokens_between_steps if others_wait else PREFILL_CHUNK
        self._prefilled_since_step += self._prefiller.prefill_chunk(self.running.index(completion), max_tokens)

    def shrink(self) -> None:
        """Free a large KV cache, if nothing is running."""
        if not self.running:
            self.runner.shrink()

    def step(self) -> list[Completion]:
        """Admit what fits, give every running completion one more token, and return those completions."""
        while self.can_admit:
            self.running.append(self.waiting.popleft())
        self._prefiller.prefill_all()
        return self.decode()

    def decode(self) -> list[Completion]:
        """Give one more token to each completion whose prompt has been read, and return those completions.

        The batch has no holes, so a row whose prompt is still being read takes part too, with its next prompt token.
        """
        runtime = self.model.runtime
        ready_rows = [row for row, completion in enumerate(self.running) if not completion.unread]
        still_reading = [completion for completion in self.running if completion.unread]
        batch = [self.running[row] for row in ready_rows]
        sampler = Sampler(self.model, batch, self._records_log_probs)
        padding = [0] * (runtime.round_up(len(batch)) - len(batch))
        selected = runtime.put(np.array(ready_rows + padding)) if still_reading else None
        tokens = [completion.next_input for completion in self.running]
        logits = self.runner.decode(tokens, [completion.cached for completion in self.running])
        sampler.sample(logits if selected is None else logits.index_select(0, selected))
        for completion in still_reading:
            completion.cached += 1
        for row in range(len(self.running)):
            self._prefiller.keep(row)
        for completion in batch:
            if completion.finish and not completion.keep_cache:
                self.remove(completion)
        self._prefilled_since_step = 0
        return batch


def _shared_prefix(prompts: list[list[int]]) -> list[int]:
    """Return the tokens that all prompts begin with, or none if they are few. Each prompt keeps its last token."""
    first, last = min(prompts), max(prompts)  # All the others sort between these two, so they share as much.
    most = min(map(len, prompts)) - 1
    length = next((index for index in range(most) if first[index] != last[index]), most)
    saved = length * (len(prompts) - 1)
    return first[:length] if saved >= MIN_SHARED_FRACTION * sum(map(len, prompts)) else []


def generate(
    model: LanguageModel, prompts: Sequence[Sequence[int]], sampling: Sampling, labels: bool = False
) -> list[Completion]:
    """Complete every prompt, in one batch. With `labels`, a classifier answers each with one of its labels."""
    scheduler = Scheduler(model)
    options = TokenOptions(label_constraint(model) if labels else None)
    completions = [scheduler.add(prompt, sampling, draw=index, options=options) for index, prompt in enumerate(prompts)]
    scheduler.plan_batch()
    while scheduler.busy:
        scheduler.step()
    return completions


def stream(
    model: LanguageModel, prompt: Sequence[int], sampling: Sampling, options: TokenOptions | None = None
) -> Iterator[Completion]:
    """Complete one prompt, yielding it after each token."""
    scheduler = Scheduler(model)
    scheduler.add(prompt, sampling, options=options)
    while scheduler.busy:
        yield from scheduler.step()
