"""Continuous batching for the server. One worker thread owns the model, and decodes concurrent requests together."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple, Self

from ...device.text import plural
from ...model.inference.completion import Completion
from ...model.inference.generation import Decoder
from ...model.inference.sampling import Sampling
from ...model.io.folder import LanguageModel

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


@dataclass(eq=False)
class Job:
    """One request's prompts, one for each choice. A job is created and read on the event loop."""

    prompts: list[list[int]]
    sampling: Sampling
    stop: list[str]
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _queue: asyncio.Queue[Update | GenerationFailed] = field(default_factory=asyncio.Queue)

    def send(self, item: Update | GenerationFailed) -> None:
        """Pass an update or an error from the worker thread to the event loop."""
        with suppress(RuntimeError):  # The server is shutting down, and its loop has closed.
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)

    async def updates(self) -> AsyncIterator[Update]:
        """Yield updates until every choice has finished."""
        unfinished = len(self.prompts)
        while unfinished:
            item = await self._queue.get()
            if isinstance(item, GenerationFailed):
                raise item
            if item.finish_reason is not None:
                unfinished -= 1
            yield item


class Engine:
    """Runs jobs on the worker thread. The event loop calls the public methods, and the worker runs the private ones."""

    def __init__(self, model: LanguageModel, max_batch: int, max_queue: int) -> None:
        self.model = model
        self.capacity = max_batch + max_queue
        self._decoder = Decoder(model, max_batch)
        self._accepted: set[Job] = set()  # Only the event loop uses this.
        self._owners: dict[Completion, tuple[Job, int]] = {}  # The job and choice index. Only the worker uses this.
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
        return sum(len(job.prompts) for job in self._accepted)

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
            self._commands.put(partial(self._abort, job, "The request was canceled."))

    def _run(self) -> None:
        while True:
            if self._commands.empty() and self._decoder.busy:
                self._step()
                continue
            command = self._commands.get()
            if command is None:
                return
            command()

    def _add(self, job: Job) -> None:
        for index, prompt in enumerate(job.prompts):
            completion = self._decoder.add(prompt, job.sampling, job.stop, draw=index)
            self._owners[completion] = (job, index)

    def _abort(self, job: Job, reason: str) -> None:
        completions = [completion for completion, (owner, _) in self._owners.items() if owner is job]
        for completion in completions:
            self._decoder.remove(completion)
            del self._owners[completion]
        job.send(GenerationFailed(reason))
        self._decoder.shrink()

    def _step(self) -> None:
        """Prefill one waiting prompt, or else decode one token for the whole batch.

        Prompts are prefilled one at a time, so that one that runs out of memory fails alone.
        """
        decoder = self._decoder
        batch = [decoder.waiting[0]] if decoder.can_admit else list(decoder.running)
        try:
            if decoder.can_admit:
                decoder.admit()
                return
            decoder.step()
        except Exception as error:  # Whatever went wrong, the next request must still be served.
            log.exception(f"A request failed: {error!r}")
            for job in {self._owners[completion][0] for completion in batch}:
                self._abort(job, f"Generation failed: {type(error).__name__}. The server's log has the details.")
            return
        for completion in batch:
            job, index = self._owners[completion]
            if completion.finish:
                del self._owners[completion]
            if completion.latest or completion.finish:
                job.send(Update(index, completion.text, len(completion.ids), completion.finish))
