"""Continuous batching for the server. One worker thread owns the model, and decodes concurrent requests together."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple, Self

from ...base.errors import UserError
from ...base.wording import plural
from ...model.inference.completion import Completion, TokenOptions
from ...model.inference.constraints import ConstraintFailed
from ...model.inference.generation import Scheduler
from ...model.inference.log_probs import ScoredToken, score_prompt
from ...model.inference.sampler import Sampler
from ...model.inference.sampling import Sampling
from ...model.language_model import LanguageModel

log = logging.getLogger(__name__)


class QueueFull(Exception):
    pass


class GenerationFailed(Exception):
    pass


class Update(NamedTuple):
    """The state of one choice after a decoding step."""

    choice_index: int
    text: str  # All of the text so far.
    num_tokens: int
    finish_reason: str | None
    scored: list[ScoredToken]  # The tokens since the last update, if the request asks for log-probabilities.
    scored_prompt: list[ScoredToken]  # The prompt's tokens, in the first update of a request that echoes them.
    cached_tokens: int = 0  # How many of the prompt's tokens did not have to be computed.


@dataclass(eq=False)
class Job:
    """One request's prompts, one for each choice. A job is created and read on the event loop."""

    prompts: list[list[int]]
    sampling: Sampling
    stop: list[str]
    options: TokenOptions
    echo: bool = False  # Whether the response repeats the prompt.
    generates: bool = True  # False if the prompt is all that it holds.
    _finished: int = 0
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _queue: asyncio.Queue[Update | Exception] = field(default_factory=asyncio.Queue)

    @property
    def unfinished(self) -> int:
        """How many replies are running or queued. One that has finished is not, even if its client has not read it."""
        return len(self.prompts) - self._finished

    def send(self, item: Update | Exception) -> None:
        """Pass an update or an error from the worker thread to the event loop."""
        with suppress(RuntimeError):  # The server is shutting down, and its loop has closed.
            self._loop.call_soon_threadsafe(self._receive, item)

    def _receive(self, item: Update | Exception) -> None:
        if isinstance(item, Exception):
            self._finished = len(self.prompts)
        elif item.finish_reason:
            self._finished += 1
        self._queue.put_nowait(item)

    async def updates(self) -> AsyncIterator[Update]:
        """Yield updates until every choice has finished."""
        unfinished = len(self.prompts)
        while unfinished:
            item = await self._queue.get()
            if isinstance(item, Exception):
                raise item
            if item.finish_reason is not None:
                unfinished -= 1
            yield item


@dataclass
class Choice:
    """What the worker knows of one reply, beyond its completion."""

    job: Job
    index: int
    scored_prompt: list[ScoredToken] = field(default_factory=list)  # These have yet to be sent.

    def send(self, completion: Completion) -> None:
        """Report a step that added a token."""
        scored = completion.scored[-1:]
        if completion.latest or completion.finish or scored:
            tokens = len(completion.ids)
            update = Update(self.index, completion.text, tokens, completion.finish, scored, self.scored_prompt)
            self.job.send(update._replace(cached_tokens=completion.reused))
            self.scored_prompt = []


class Engine:
    """Runs jobs on the worker thread. The event loop calls the public methods, and the worker runs the private ones."""

    def __init__(self, model: LanguageModel, max_batch: int, max_queue: int) -> None:
        self.model = model
        self.capacity = max_batch + max_queue
        self._scheduler = Scheduler(model, max_batch)
        self._accepted: set[Job] = set()  # Only the event loop uses this.
        self._owners: dict[Completion, Choice] = {}  # Only the worker uses this, and the next.
        self._to_score: deque[Choice] = deque()  # Those whose prompts need log-probabilities first.
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None stops the worker.
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._commands.put(None)
        self._thread.join()

    @property
    def num_replies(self) -> int:
        """Return the number of replies that are running or queued."""
        return sum(job.unfinished for job in self._accepted)

    def check_capacity(self, new_replies: int) -> None:
        """Raise QueueFull if this many more replies do not fit."""
        if self.num_replies + new_replies > self.capacity:
            limit = plural(self.capacity, "reply", "replies")
            raise QueueFull(f"The server is at its limit of {limit}, running or queued. Try again shortly.")

    def submit(self, job: Job) -> None:
        self.check_capacity(len(job.prompts))
        self._accepted.add(job)
        self._commands.put(partial(self._add, job))

    def release(self, job: Job) -> None:
        """Free the job's slots, because it has finished or its client has disconnected."""
        if job in self._accepted:
            self._accepted.remove(job)
            self._commands.put(partial(self._abort, job, GenerationFailed("The request was canceled.")))

    def _run(self) -> None:
        while True:
            if self._commands.empty() and (self._scheduler.busy or self._to_score):
                if self._to_score:
                    self._score(self._to_score.popleft())
                if self._scheduler.busy:
                    self._step()
                continue
            command = self._commands.get()
            if command is None:
                return
            command()

    def _add(self, job: Job) -> None:
        job.sampling = job.sampling.for_model(self.model.lineage)
        for index in range(len(job.prompts)):
            choice = Choice(job, index)
            if job.echo and job.options.top_log_probs is not None:
                self._to_score.append(choice)
            else:
                self._start(choice)

    def _start(self, choice: Choice) -> None:
        job = choice.job
        if not job.generates:
            job.send(Update(choice.index, "", 0, "length", [], choice.scored_prompt))
            return
        prompt = job.prompts[choice.index]
        completion = self._scheduler.add(prompt, job.sampling, job.stop, draw=choice.index, options=job.options)
        self._owners[completion] = choice

    def _score(self, choice: Choice) -> None:
        """Compute a prompt's log-probabilities. A reply of one token comes from the same pass, and needs no cache."""
        job = choice.job
        prompt = job.prompts[choice.index]
        try:
            choice.scored_prompt, logits = score_prompt(self.model, prompt, job.options.top_log_probs or 0)
            if job.generates and job.sampling.max_new_tokens == 1:
                completion = Completion.begin(self.model, prompt, job.sampling, job.stop, choice.index, job.options)
                Sampler(self.model, [completion]).sample(logits.expand(self.model.runtime.round_up(1), -1))
                choice.send(completion)
            else:
                self._start(choice)
        except Exception as error:  # noqa: BLE001  Whatever went wrong, the next request must still be served.
            self._fail({job}, error)

    def _fail(self, jobs: set[Job], error: Exception) -> None:
        log.error(f"A request failed: {error!r}", exc_info=error)
        for job in jobs:
            message = f"Generation failed: {type(error).__name__}. The server's log has the details."
            self._abort(job, GenerationFailed(message))

    def _abort(self, job: Job, error: GenerationFailed | UserError) -> None:
        completions = [completion for completion, choice in self._owners.items() if choice.job is job]
        for completion in completions:
            self._scheduler.remove(completion)
            del self._owners[completion]
        self._to_score = deque(choice for choice in self._to_score if choice.job is not job)
        job.send(error)
        self._scheduler.shrink()

    def _step(self) -> None:
        """Admit one waiting prompt, or prefill a chunk of one, or else decode one token for the whole batch.

        Prompts are taken one at a time, so that one that runs out of memory fails alone.
        """
        scheduler = self._scheduler
        alone = scheduler.waiting[0] if scheduler.can_admit else scheduler.due_for_prefill
        batch = [alone] if alone else list(scheduler.running)
        try:
            if scheduler.can_admit:
                scheduler.admit()
                return
            if alone:
                scheduler.prefill_chunk(alone)
                return
            batch = scheduler.decode()
        except ConstraintFailed as error:  # The step has changed nothing, so the others take it again.
            failed = next(completion for completion in batch if completion.constraint is error.constraint)
            self._abort(self._owners[failed].job, error)
            return
        except Exception as error:  # noqa: BLE001  Whatever went wrong, the next request must still be served.
            self._fail({self._owners[completion].job for completion in batch}, error)
            return
        for completion in batch:
            self._owners[completion].send(completion)
            if completion.finish:
                del self._owners[completion]
