"""Choose the teacher, and ask it for lists of messages in batches until the time is up."""

import logging
import math
import re
import time
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ....base.errors import UserError
from ....base.wording import plural
from ....dataset.records import Conversation
from ....device.memory import free_memory
from ....eval.client import Client, is_url, open_teacher
from ....model.inference.sampling import Sampling
from ....text.messages import Message, excerpt, is_valid_text
from .output import Output
from .settings import SynthesizeSettings

log = logging.getLogger(__name__)

T = TypeVar("T")

REQUESTS = tomllib.loads(files(__package__).joinpath("requests.toml").read_text(encoding="utf-8"))
LIST_LENGTH = 6  # As in the examples of those requests.
LIST_TOKENS = 90
MAX_LIST_TOKENS = 600
MIN_USABLE_SHARE = 0.1
DEFAULT_MINUTES = 15
LIST_MARKS = re.compile(r"""^\s*(?:\d{1,2}[.)]\s+|[-*•]\s+)?["“]?|["”]?\s*$""")


class Candidate(NamedTuple):
    name: str
    parameters: float
    times_needed: float  # It is worth its time only if it can write this many times the least that is needed.


TEACHERS = (
    Candidate("Qwen/Qwen3-4B-Instruct-2507", 4.0e9, 12),
    Candidate("HuggingFaceTB/SmolLM2-1.7B-Instruct", 1.7e9, 1),
    Candidate("ibm-granite/granite-4.0-350m", 0.35e9, 1),
)


@dataclass
class Teacher:
    """It is loaded only once there is something to ask."""

    settings: SynthesizeSettings
    tokens_needed: float  # The least that it has to read and write for a useful result.
    last_reply: str = ""

    @cached_property
    def name(self) -> str:
        """The teacher that the user named, or else the best that fits the memory and the time. That is never remote."""
        if self.settings.teacher:
            return self.settings.teacher
        runtime = self.settings.hardware.runtime(training_width=2048)
        flops = 60 * (self.settings.minutes or DEFAULT_MINUTES) * runtime.capabilities.typical_flops
        room = free_memory(runtime.device) / runtime.dtype.itemsize / 1.4  # The rest is for the KV cache.
        affordable = flops / 2 / self.tokens_needed
        fitting = (each for each in TEACHERS if each.parameters <= min(room, affordable / each.times_needed))
        name = next(fitting, TEACHERS[-1]).name
        log.info(f"Teacher: {name}, the best that fits this machine and the time. --teacher names another.")
        return name

    @cached_property
    def client(self) -> Client:
        settings = self.settings
        if is_url(self.name):
            log.info(f"Your data is sent to {self.name}")
        root = Path(settings.save_dir).expanduser()
        return open_teacher(self.name, root, settings.hardware, settings.api_key, settings.timeout)

    def ask(self, request: dict[str, Any], items: Sequence[str], sampling: Sampling) -> list[list[str]]:
        """Return the lines of the reply about each item, without the marks of a list or a line that was cut off."""
        shown: list[Message] = []
        for item, reply in request["examples"].items():
            shown += [_user(request, item), {"role": "assistant", "content": reply}]
        lists = []
        chats = [Conversation([*shown, _user(request, item)]) for item in items]
        for message, is_cut_off in self.client.respond(chats, sampling):
            self.last_reply = message["content"]
            lines = (LIST_MARKS.sub("", line) for line in self.last_reply.splitlines()[: -1 if is_cut_off else None])
            lists.append([line for line in lines if line and not line.endswith(":") and is_valid_text(line)])
        return lists

    def lists(self, request: dict[str, Any], items: Sequence[str], seed: int, length: int = 0) -> list[list[str]]:
        """Sample a list of messages for each item. `length` is that of a typical one, in characters."""
        temperature = 0.9 if self.settings.temperature is None else self.settings.temperature
        limit = min(MAX_LIST_TOKENS, max(LIST_TOKENS, 2 * length))
        sampling = Sampling(temperature=temperature, top_p=0.95, max_new_tokens=limit, seed=self.settings.seed + seed)
        return [lines[: 2 * LIST_LENGTH] for lines in self.ask(request, items, sampling)]

    def require_usable(self, usable: int, asked: int) -> None:
        if usable < MIN_USABLE_SHARE * asked:
            raise UserError(
                f"{self.name} wrote nothing usable: {usable:,} of the {asked:,} texts that it was asked for. "
                f"Its last reply was {excerpt(self.last_reply)}. Check it, or choose another --teacher."
            )


def timed(batches: Sequence[Sequence[T]], unit: str, minutes: float | None, output: Output) -> Iterator[Sequence[T]]:
    """Yield batches until the time is up, and show the progress after each."""
    start, allowed = time.monotonic(), 60 * (minutes or math.inf)
    done, total = 0, sum(map(len, batches))
    for batch in batches:
        yield batch
        done += len(batch)
        elapsed = time.monotonic() - start
        left = max(0, min(elapsed * (total - done) / done, allowed - elapsed))
        log.info(
            f"{done:,} of {plural(total, unit)}  {sum(map(len, output.rows)):,} written  "
            f"{output.dropped.total():,} dropped  {timedelta(seconds=round(left))} left"
        )
        if elapsed + elapsed / done * len(batch) / 2 >= allowed and done < total:  # Most of the next would be too late.
            log.info(f"The time is up, with {plural(total - done, unit)} not asked about.")
            return


def in_batches(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _user(request: dict[str, Any], item: str) -> Message:
    return {"role": "user", "content": f"{request['request']}\n{item}"}
