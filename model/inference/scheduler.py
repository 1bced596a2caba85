"""Continuous batching: sequences join and leave the batch between steps, so a short one never waits for a long one."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate, islice
from random import Random

from torch import Tensor

from ...base.errors import UserError
from ...formats.config import TASK_NAMES
from ..language_model import LanguageModel
from .completion import Completion, TextStream, TokenOptions
from .constraints import ConstraintFailed
from .context import check_prompt
from .decode import SamplingGroup, sampling_groups
from .drafts import draft
from .labels import label_constraint
from .log_probs import score_prompt
from .prefill import PREFILL_CHUNK, Prefiller
from .sampling import Sampling

CPU_TOKENS_BETWEEN_STEPS = 64  # A CPU reads this many tokens of a prompt in the time of a few decoding steps.
MAX_BATCH_ROWS = 256  # When all the prompts are known ahead, this many are decoded at once if memory allows.
MIN_SHARED_FRACTION = 0.1  # A prefix that saves less of the prompts' tokens is not worth giving up fused attention.


class Scheduler:
    """Drives all generation: `add` prompts, and call `step` while it is `busy`.

    `running[i]` owns row i of the KV cache, which holds all of its tokens but the last.
    """

    def __init__(
        self,
        model: LanguageModel,
        max_rows: int = 64,
        record_log_probs: bool = False,
        use_graphs: bool = True,
        interleave: bool = False,
        use_drafts: bool = True,
    ) -> None:
        """`interleave` is for a server. Prompts are then read one at a time, in chunks between the others' tokens."""
        if model.backbone.config.task != "text":
            raise UserError(f"This is {TASK_NAMES[model.backbone.config.task]}, which scores text and writes none.")
        self.model = model
        self.max_rows = max_rows
        self.runner = model.runner_class(
            model.backbone, model.runtime, len(model.tokenizer), record_log_probs, use_graphs
        )
        self.waiting: deque[Completion] = deque()
        self.running: list[Completion] = []
        self._to_score: deque[Completion] = deque()  # Those whose prompts need log-probabilities first.
        self._scheduled: list[Completion] = []  # Those that are being computed.
        self._records_log_probs = record_log_probs
        self._interleaves = interleave and self.runner.can_resume
        self._uses_drafts = use_drafts
        self._prefix: list[int] = []
        self._prefiller = Prefiller(model, self.runner, self.running)
        self._tokens_between_steps = PREFILL_CHUNK if model.runtime.is_accelerator else CPU_TOKENS_BETWEEN_STEPS

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running or self._to_score)

    def add(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        stream_id: int = 0,
        after: Completion | None = None,
        options: TokenOptions | None = None,
    ) -> Completion:
        """Queue a prompt. Completions with one seed and different `stream_id`s are independent samples.

        A prompt that continues the finished completion `after` takes over its row, and prefills only new tokens.
        """
        options = options or TokenOptions()
        rng = Random(None if sampling.seed is None else f"{sampling.seed}/{stream_id}")
        ids = check_prompt(self.model, list(prompt))
        constraint = options.grammar.start() if options.grammar else None
        completion = Completion(ids, sampling, rng, TextStream(options.stop), options, constraint)
        if self._prefix:
            assert ids[:-1][: len(self._prefix)] == self._prefix, "The prompt lacks the shared prefix."
            completion.cached = len(self._prefix)
        if after:
            completion.cached = after.cached
            self.runner.reserve(len(self.running), completion.length)
            self.running[self.running.index(after)] = completion
        elif options.score_prompt:
            self._to_score.append(completion)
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
        for queue in (self.waiting, self._to_score):
            if completion in queue:
                queue.remove(completion)

    def shrink(self) -> None:
        """Free a large KV cache, if nothing is running."""
        if not self.running:
            self.runner.shrink()

    def step(self) -> list[Completion]:
        """Read new prompts, give a token or more to each completion that is ready for it, and return those."""
        scored = self._score_prompt(self._to_score.popleft()) if self._to_score else []
        self.prefill()
        return scored + self.decode()

    def at_fault(self, error: Exception) -> list[Completion]:
        """Return the completions for which `step` raised this error. Once they are removed, the others can go on."""
        if isinstance(error, ConstraintFailed):
            return [completion for completion in self._scheduled if completion.constraint is error.constraint]
        return self._scheduled

    def prefill(self) -> None:
        """Admit the prompts that have room, and read them: to their ends, or when interleaving, for one chunk."""
        running = self.running
        while self.waiting and len(running) < self.max_rows:
            self._scheduled = list(islice(self.waiting, 1 if self._interleaves else self.max_rows - len(running)))
            self.runner.reserve(len(running) + len(self._scheduled), max(each.length for each in self._scheduled))
            running += [self.waiting.popleft() for _ in self._scheduled]

        sources = self._prefiller.sources()
        tokens_read = 0
        while rows := [row for row, source in sources.items() if row == source and running[row].unread]:
            max_tokens = PREFILL_CHUNK
            if self._interleaves:  # The prompt that is nearest to its end goes alone, so it also fails alone.
                rows = [min(rows, key=lambda row: running[row].unread)]
                if not all(completion.unread for completion in running):
                    max_tokens = self._tokens_between_steps
                if tokens_read >= max_tokens:
                    break
            else:
                rows = self._prefiller.longest_rows(rows)
            self._scheduled = [running[row] for row in rows]
            tokens_read += self._prefiller.read(rows, max_tokens)

        for row, source in sources.items():
            if row != source and not running[source].unread:
                self._scheduled = [running[row]]
                self._prefiller.copy_prompt(source, row)

    def decode(self) -> list[Completion]:
        """Give a token or more to each completion whose prompt has been read, and return those completions.

        The batch has no holes, so a row whose prompt is still being read takes part too, with its next prompt token.
        """
        batch = self._scheduled = list(self.running)
        ready = [row for row, completion in enumerate(batch) if not completion.unread]
        if not ready:
            return []
        groups = sampling_groups(self.model, batch, ready)
        runs = [[completion.next_input, *self._draft(completion)] for completion in batch]
        starts = [completion.cached for completion in batch]
        if any(run[1:] for run in runs):
            self._sample_along(runs, self.runner.decode_runs(runs, starts), groups)
        else:
            logits = self.runner.decode([token for (token,) in runs], starts)
            for group in groups:
                group.sample(logits, self._records_log_probs)
        for row, completion in enumerate(batch):
            if completion.unread:
                completion.cached += 1
            self._prefiller.keep(row)
        for completion in batch:
            if completion.finish and not completion.keep_cache:
                self.remove(completion)
        return [batch[row] for row in ready]

    def _draft(self, completion: Completion) -> list[int]:
        if completion.unread or not self._uses_drafts:
            return []
        room = min(completion.sampling.max_new_tokens - len(completion.ids), self.model.context - completion.length)
        return draft(completion, min(self.runner.spare_tokens(len(self.running)), room - 1))

    def _sample_along(self, runs: list[list[int]], logits: Tensor, groups: list[SamplingGroup]) -> None:
        """Sample from each run's logits in turn, for as long as the sampled tokens are the ones that were guessed."""
        batch, firsts = self.running, list(accumulate(map(len, runs), initial=0))
        rows = [row for row, completion in enumerate(batch) if not completion.unread]
        for index in range(max(map(len, runs))):
            at_index = logits[[first + min(index, len(run) - 1) for first, run in zip(firsts, runs, strict=False)]]
            for group in groups:
                group.sample(at_index, self._records_log_probs)
            rows = [row for row in rows if not batch[row].finish and runs[row][index + 1 :][:1] == batch[row].ids[-1:]]
            try:
                groups = sampling_groups(self.model, batch, rows)
            except ConstraintFailed:  # It is raised again in the next step, when no other completion is half done.
                return
            if not rows:
                return

    def _score_prompt(self, completion: Completion) -> list[Completion]:
        """Score a prompt, and return its completion if that has finished. One token needs no other pass or cache."""
        self._scheduled = [completion]
        options = completion.options
        completion.scored_prompt, logits = score_prompt(self.model, completion.prompt, options.top_log_probs or 0)
        if options.score_only:
            completion.finish = "length"
        elif completion.sampling.max_new_tokens == 1:
            (group,) = sampling_groups(self.model, [completion], [0])
            group.sample(logits.expand(self.model.runtime.round_up(1), -1), self._records_log_probs)
        else:
            self.waiting.append(completion)
        return [completion] if completion.finish else []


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
    completions = [
        scheduler.add(prompt, sampling, stream_id=index, options=options) for index, prompt in enumerate(prompts)
    ]
    scheduler.plan_batch()
    while scheduler.busy:
        scheduler.step()
    return completions
