"""The server's worker thread. It owns the model, and steps the scheduler for all requests together."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple, Self

from ...base.errors import UserError
from ...base.wording import plural
from ...chat.conversation import Event, Exchange, Prompt
from ...device.turns import device_turn
from ...model.inference.scheduler import Scheduler
from ...model.language_model import LanguageModel

log = logging.getLogger(__name__)


class QueueFull(Exception):
    pass


class GenerationFailed(Exception):
    pass


class Update(NamedTuple):
    """What is new in one of a request's replies. The worker may have gone further by the time that this is read."""

    choice: int
    exchange: Exchange
    events: list[Event]
    tokens: slice  # The new ones among the completion's.
    finish: str | None


class Submission:
    """One request's prompts, one for each choice. It is made and read on the event loop, and the worker fills it in."""

    def __init__(self, prompts: list[Prompt], streams: bool) -> None:
        self.prompts = prompts
        self.exchanges: list[Exchange] = []
        self.unfinished = len(prompts)  # A reply that has finished does not count, even if its client has not read it.
        self._streams = streams  # Otherwise each choice has only one update, which is the whole reply.
        self._reported = [0] * len(prompts)  # The number of each choice's tokens that have been sent.
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Update | Exception] = asyncio.Queue()

    async def updates(self) -> AsyncIterator[Update]:
        """Yield updates until every choice has finished."""
        left = len(self.prompts)
        while left:
            item = await self._queue.get()
            if isinstance(item, Exception):
                raise item
            left -= bool(item.finish)
            yield item

    def report(self) -> None:
        """Send what the scheduler's last step has added."""
        for choice, exchange in enumerate(self.exchanges):
            start, end, finish = self._reported[choice], len(exchange.completion.ids), exchange.completion.finish
            if not exchange.done and (finish or (self._streams and start < end)):
                self._reported[choice] = end
                self.unfinished -= bool(finish)
                self.send(Update(choice, exchange, exchange.advance(), slice(start, end), finish))

    def send(self, item: Update | Exception) -> None:
        """Pass an update or an error from the worker thread to the event loop."""
        with suppress(RuntimeError):  # The server is shutting down, and its loop has closed.
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)


class Engine:
    """Runs submissions. The event loop calls the public methods, and the worker thread runs the private ones."""

    def __init__(self, model: LanguageModel, max_batch: int, max_queue: int) -> None:
        self.model = model
        self.capacity = max_batch + max_queue
        self._new_scheduler = partial(Scheduler, model, max_batch, interleave=True)
        self._scheduler = self._new_scheduler()
        self._accepted: set[Submission] = set()  # Only the event loop uses this.
        self._started: set[Submission] = set()  # Only the worker uses this.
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
        return sum(submission.unfinished for submission in self._accepted)

    def check_capacity(self, new_replies: int) -> None:
        """Raise QueueFull if this many more replies do not fit."""
        if self.num_replies + new_replies > self.capacity:
            limit = plural(self.capacity, "reply", "replies")
            raise QueueFull(f"The server is at its limit of {limit}, running or queued. Try again shortly.")

    def submit(self, submission: Submission) -> None:
        self.check_capacity(len(submission.prompts))
        self._accepted.add(submission)
        self._commands.put(partial(self._start, submission))

    def release(self, submission: Submission) -> None:
        """Free the submission's slots, because it has finished or its client has disconnected."""
        if submission in self._accepted:
            self._accepted.remove(submission)
            self._commands.put(partial(self._end, submission, GenerationFailed("The request was canceled.")))

    def _run(self) -> None:
        while True:
            try:
                while self._commands.empty() and self._scheduler.busy:
                    with device_turn():
                        self._step()
                if not (command := self._commands.get()):
                    return
                with device_turn():
                    command()
            except Exception as error:  # noqa: BLE001  The KV cache may be half moved, but later requests need a worker.
                self._scheduler = self._new_scheduler()
                for submission in list(self._started):
                    self._end(submission, error)

    def _start(self, submission: Submission) -> None:
        """Queue the replies. An `Exchange` adds its prompt to the scheduler when it is made."""
        self._started.add(submission)
        submission.exchanges = [Exchange(self._scheduler, each, index) for index, each in enumerate(submission.prompts)]
        submission.report()  # A reply that the documents gave is whole already.

    def _step(self) -> None:
        try:
            self._scheduler.step()
        except Exception as error:  # noqa: BLE001  Whatever went wrong, the other requests must still be served.
            at_fault = self._scheduler.at_fault(error)
            for submission in list(self._started):
                if any(exchange.completion in at_fault for exchange in submission.exchanges):
                    self._end(submission, error)
        for submission in list(self._started):
            try:
                submission.report()
            except Exception as error:  # noqa: BLE001  The same holds for a reply that cannot be parsed.
                self._end(submission, error)

    def _end(self, submission: Submission, error: Exception) -> None:
        """Take a submission's replies out of the batch, and give its reader the reason."""
        if not isinstance(error, UserError | GenerationFailed):
            log.error(f"A request failed: {error!r}", exc_info=error)
            error = GenerationFailed(f"Generation failed: {type(error).__name__}. The server's log has the details.")
        for exchange in submission.exchanges:
            self._scheduler.remove(exchange.completion)
        self._started.discard(submission)
        submission.unfinished = 0
        submission.send(error)
        self._scheduler.shrink()
