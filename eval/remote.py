"""A client for a model that is served through an OpenAI-compatible API."""

import http.client
import json
import logging
import re
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from threading import Event
from typing import Any

from ..base.errors import UserError
from ..base.wording import plural
from ..chat.reply import parse_tool_call
from ..dataset.records import Conversation
from ..model.inference.sampling import Sampling
from ..text.messages import Message

log = logging.getLogger(__name__)

CONCURRENT_REQUESTS = 4
TIMEOUT_SECONDS = 600
FIRST_WAIT_SECONDS = 1  # It doubles with each attempt, unless the server says how long to wait.
MAX_WAIT_SECONDS = 60
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
THINKING = re.compile(r"^\s*<think>.*?(?:</think>\s*|\Z)", re.DOTALL)  # Some servers leave it in the content.


class PassingFailure(UserError):
    """A request failed in a way that the next attempt may not."""

    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        self.retry_after = min(int(retry_after), MAX_WAIT_SECONDS) if retry_after.isdecimal() else None


def is_url(reference: str) -> bool:
    return reference.startswith(("http://", "https://"))


@dataclass(frozen=True)
class RemoteModel:
    """Calling this with a list of conversations returns the served model's reply to each."""

    url: str  # Such as http://127.0.0.1:11434/v1#qwen3, where the part after the # is the model's name.
    api_key: str | None
    sampling: Sampling
    schema: dict[str, Any] | None = None  # The JSON Schema that each reply should follow.
    timeout: float = TIMEOUT_SECONDS
    attempts: int = 1
    _abandoned: Event = field(default_factory=Event, repr=False, compare=False)  # It ends the waits between attempts.

    @cached_property
    def name(self) -> str:
        """The name in the URL, or else the first model that the server lists."""
        return self.url.partition("#")[2] or str(self._call("models")["data"][0]["id"])

    def __call__(self, conversations: Sequence[Conversation]) -> list[Message]:
        replies = list(self.replies(conversations))
        if cut_off := [message for message, is_cut_off in replies if is_cut_off]:
            empty = sum(not message["content"].strip() for message in cut_off)
            notice = f"Cut off at {plural(self.sampling.max_new_tokens, 'token')}: "
            notice += plural(len(cut_off), "reply", "replies")
            notice += f", {empty:,} of them with no answer yet, as when a model is still thinking" if empty else ""
            log.warning(f"{notice}. That may lower the score. Raise --max_new_tokens.")
        return [message for message, _ in replies]

    def replies(self, conversations: Sequence[Conversation]) -> Iterator[tuple[Message, bool]]:
        """Yield the replies in order, each as soon as it has come, and with whether it was cut off."""
        self._abandoned.clear()
        pool = ThreadPoolExecutor(CONCURRENT_REQUESTS)
        try:
            yield from pool.map(self._respond, conversations)
        except (LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{self.url} does not respond like OpenAI's API ({error!r}). Check the URL.") from None
        finally:
            self._abandoned.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _respond(self, conversation: Conversation) -> tuple[Message, bool]:
        sampling = self.sampling
        request = {
            "model": self.name,
            "messages": _to_openai(conversation.messages),
            "tools": conversation.tools,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "max_tokens": sampling.max_new_tokens,
            "seed": sampling.seed,
        }
        # Not every server has these, so they are sent only if the user sets them.
        optional = ("top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
        request |= {name: value for name, value in sampling.given().items() if name in optional}
        if self.schema:
            del request["tools"]
            named = {"name": "reply", "schema": self.schema, "strict": True}
            request["response_format"] = {"type": "json_schema", "json_schema": named}
        choice = self._call("chat/completions", request)["choices"][0]
        reply = choice["message"]

        message: Message = {"role": "assistant", "content": THINKING.sub("", reply.get("content") or "")}
        read = (parse_tool_call(json.dumps(sent["function"])) for sent in reply.get("tool_calls") or [])
        if calls := [call for call in read if call]:
            message["tool_calls"] = calls
        return message, choice.get("finish_reason") == "length"

    def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        for attempt in range(self.attempts - 1):
            try:
                return self._call_once(route, body)
            except PassingFailure as failure:
                seconds = FIRST_WAIT_SECONDS * 2**attempt if failure.retry_after is None else failure.retry_after
                log.info(f"{failure} Trying again in {seconds} s.")
                if self._abandoned.wait(seconds):
                    raise
        return self._call_once(route, body)

    def _call_once(self, route: str, body: dict[str, Any] | None) -> Any:
        """POST `body` as JSON, or GET if there is none, and return the parsed response."""
        base_url = self.url.partition("#")[0].rstrip("/")
        url = f"{base_url}/{route}"
        try:
            data = json.dumps(body).encode() if body else None
            request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
            if self.api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self.api_key}")
            with urllib.request.urlopen(request, timeout=self.timeout) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            detail = error.read(300).decode(errors="replace")
            if error.code in PASSING_STATUSES:
                message = f"{url} answered {error.code}: {detail!r}. It is busy or failing."
                raise PassingFailure(message, error.headers.get("Retry-After", "")) from None
            raise UserError(f"{url} answered {error.code}: {detail}. Check the URL and --api_key.") from None
        except TimeoutError:
            raise PassingFailure(f"{url} timed out after {self.timeout:g} s.") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise PassingFailure(f"{url} did not return JSON ({error}). Check that the server is running.") from None


def _to_openai(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Convert messages to OpenAI's format, where a tool call has string arguments and an id that its result repeats."""
    converted = []
    unanswered_ids: list[str] = []
    for message_index, message in enumerate(messages):
        entry: dict[str, Any] = {"role": message["role"], "content": message["content"]}
        if message["role"] == "tool" and unanswered_ids:
            entry["tool_call_id"] = unanswered_ids.pop(0)
        for call_index, call in enumerate(message.get("tool_calls", [])):
            call_id = f"call_{message_index}_{call_index}"
            unanswered_ids.append(call_id)
            function = {"name": call["function"]["name"], "arguments": json.dumps(call["function"]["arguments"])}
            entry.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
        converted.append(entry)
    return converted
