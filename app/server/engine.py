"""One thread owns the model. Requests hand it prompts, and it decodes all that overlap in one batch."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple, Self

from ...model.folder import LanguageModel
from ...model.generation import Completion, Decoder
from ...model.sampling import Sampling

log = logging.getLogger(__name__)


class Busy(Exception):
    pass


class GenerationFailed(Exception):
    pass


class Update(NamedTuple):
    choice: int
    text: str  # So far.
    tokens: int
    finish: str | None


@dataclass(eq=False)
class Job:
    """One request's prompts, one for each choice. Made, and read, on the event loop."""

    prompts: list[list[int]]
    sampling: Sampling
    stop: list[str]
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _inbox: asyncio.Queue[Update | GenerationFailed] = field(default_factory=asyncio.Queue)

    def post(self, news: Update | GenerationFailed) -> None:
        with suppress(RuntimeError):  # The server is shutting down, and its loop has closed.
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, news)

    async def updates(self) -> AsyncIterator[Update]:
        unfinished = len(self.prompts)
        while unfinished:
            news = await self._inbox.get()
            if isinstance(news, GenerationFailed):
                raise news
            unfinished -= news.finish is not None
            yield news


class Engine:
    def __init__(self, model: LanguageModel, max_batch: int, max_queue: int) -> None:
        self.model, self.capacity = model, max_batch + max_queue
        self._decoder = Decoder(model, max_batch)
        self._accepted: set[Job] = set()  # Used by the event loop alone.
        self._owners: dict[Completion, tuple[Job, int]] = {}  # Used by the thread alone.
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._orders.put(None)
        self._thread.join()

    @property
    def load(self) -> int:
        """The replies that are being generated or are waiting to be."""
        return sum(len(job.prompts) for job in self._accepted)

    def check_room(self, replies: int) -> None:
        if self.load + replies > self.capacity:
            raise Busy(f"The server is at its limit of {self.capacity} replies, running or waiting. Try again shortly.")

    def submit(self, job: Job) -> None:
        self.check_room(len(job.prompts))
        self._accepted.add(job)
        self._orders.put(partial(self._add, job))

    def release(self, job: Job) -> None:
        """Free the job's places, whether it has finished or its client has left."""
        if job in self._accepted:
            self._accepted.remove(job)
            self._orders.put(partial(self._drop, job, "The request was cancelled."))

    def _work(self) -> None:
        while True:
            if self._orders.empty() and self._decoder.busy:
                self._advance()
            elif order := self._orders.get():
                order()
            else:
                return

    def _add(self, job: Job) -> None:
        for choice, prompt in enumerate(job.prompts):
            self._owners[self._decoder.add(prompt, job.sampling, job.stop, draw=choice)] = (job, choice)

    def _drop(self, job: Job, reason: str) -> None:
        for completion in [completion for completion, (owner, _) in self._owners.items() if owner is job]:
            self._decoder.remove(completion)
            del self._owners[completion]
        job.post(GenerationFailed(reason))
        self._decoder.shrink()

    def _advance(self) -> None:
        """Prompts are read one at a time, so that one which does not fit in memory fails alone."""
        decoder = self._decoder
        involved = [decoder.waiting[0]] if decoder.can_admit else list(decoder.running)
        try:
            if decoder.can_admit:
                decoder.admit()
                return
            decoder.step()
        except Exception as error:  # Whatever it was, the next request must still be served.
            log.exception(f"A request failed: {error!r}")
            for job in {self._owners[completion][0] for completion in involved}:
                self._drop(job, f"Generating failed: {type(error).__name__}. The server's log has the details.")
            return
        for completion in involved:
            job, choice = self._owners.pop(completion) if completion.finish else self._owners[completion]
            if completion.latest or completion.finish:
                job.post(Update(choice, completion.text, len(completion.ids), completion.finish))
