"""One client for every chat model that is evaluated, writes data or judges, whether it is loaded here or served.

A served model is named by the address of its OpenAI-compatible API, such as http://127.0.0.1:11434/v1#qwen3.
"""

import json
import logging
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from ..base.errors import UserError
from ..base.wording import plural
from ..chat.conversation import Assistant, answer_together
from ..chat.json_schema import Schema
from ..chat.reply import parse_tool_call
from ..chat.tools import Toolbox
from ..dataset.records import Conversation
from ..device.settings import DeviceSettings
from ..formats.hub import without_site
from ..formats.lookup import open_model
from ..model.inference.context import PromptTooLong
from ..model.inference.sampling import Sampling
from ..model.language_model import LanguageModel
from ..model.loading import load_saved
from ..text.messages import Message

log = logging.getLogger(__name__)

CONCURRENT_REQUESTS = 4
TIMEOUT_SECONDS = 600
RETRIES = 3
FIRST_WAIT_SECONDS = 1  # It doubles with each attempt, unless the server says how long to wait.
MAX_WAIT_SECONDS = 60
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
THINKING_TOKENS = 2000  # A served model may reason first, even if it is asked not to.
NO_THINKING = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}}  # Servers differ.
THINKING = re.compile(r"^\s*<think>.*?(?:</think>\s*|\Z)", re.DOTALL)  # Some servers leave it in the content.


class Response(NamedTuple):
    message: Message
    is_cut_off: bool


class Client(ABC):
    model: LanguageModel | None = None  # A served model's tokenizer and context are unknown.
    batch_size: int  # This many conversations keep it busy.
    is_teacher = False  # A teacher is to answer without reasoning first, or else to be given room for that.

    @abstractmethod
    def respond(
        self, chats: Sequence[Conversation], sampling: Sampling, schema: Schema | None = None
    ) -> Iterator[Response]:
        """Yield the next message of each conversation, in order. With a schema, that is JSON which follows it."""

    def ask(self, chats: Sequence[Conversation], sampling: Sampling, tokens_needed: int | None = None) -> list[Message]:
        """Return the messages to score, and log any that were cut off. `tokens_needed` would fit any right answer."""
        responses = list(self.respond(chats, sampling))
        if cut_off := [message for message, is_cut_off in responses if is_cut_off]:
            notice = (
                f"Cut off at {plural(sampling.max_new_tokens, 'token')}: {plural(len(cut_off), 'reply', 'replies')}"
            )
            had_room = tokens_needed and sampling.max_new_tokens >= tokens_needed
            if had_room and not any("reasoning_content" in message for message in cut_off):
                log.info(f"{notice}, longer than any expected one.")
            else:
                empty = sum(not message["content"].strip() for message in cut_off)
                notice += f", {empty:,} of them with no answer yet, as when a model is still thinking" if empty else ""
                log.warning(f"{notice}. That may lower the score. Raise --max_new_tokens.")
        return [message for message, _ in responses]


def is_url(reference: str) -> bool:
    return reference.startswith(("http://", "https://")) and without_site(reference) == reference


def open_teacher(name: str, save_dir: Path, hardware: DeviceSettings, api_key: str | None, timeout: float) -> Client:
    """Return a client for an address, or for a stage name, folder, Hub id or .gguf file."""
    if is_url(name):
        client: Client = RemoteClient(name, api_key, timeout)
    else:
        saved = open_model(name, save_dir).require("text")
        if not saved.lineage.chats:
            raise UserError(f"{name} has not been tuned to chat, so it cannot be the teacher. Name an instruct model.")
        # A large batch computes as training does, so training's precision suits it.
        client = LocalClient(load_saved(saved, hardware.runtime(training_width=saved.config.hidden_size)))
    client.is_teacher = True
    return client


class LocalClient(Client):
    model: LanguageModel
    batch_size = 16

    def __init__(self, model: LanguageModel) -> None:
        self.model = model

    def respond(
        self, chats: Sequence[Conversation], sampling: Sampling, schema: Schema | None = None
    ) -> Iterator[Response]:
        """Tool calls are read and not run. A prompt that is too long for the model gets an empty reply."""
        thinking = False if schema or self.is_teacher else None
        assistant = Assistant(self.model, sampling, thinking=thinking, max_turns=1, schema=schema)
        if any(chat.tools for chat in chats):
            assistant.renderer.require_tools()
        prompts = {}
        for index, chat in enumerate(chats):
            with suppress(PromptTooLong):
                with_tools = replace(assistant, toolbox=Toolbox(declared=chat.tools)) if chat.tools else assistant
                prompts[index] = with_tools.prompt(chat.messages, truncate=False)
        if too_long := len(chats) - len(prompts):
            no_room = f"no room for a reply in the model's context of {self.model.context:,} tokens"
            if not prompts:
                raise UserError(f"Every prompt leaves {no_room}. Shorten them, or the system prompt.")
            log.warning(f"Counted as wrong: {plural(too_long, 'prompt')} with {no_room}.")
        exchanges = dict(zip(prompts, answer_together(self.model, prompts.values()), strict=True))
        for exchange in map(exchanges.get, range(len(chats))):
            message = exchange.messages[-1] if exchange else {"role": "assistant", "content": ""}
            yield Response(message, bool(exchange and exchange.completion.finish == "length"))


class PassingFailure(UserError):
    """A request failed in a way that the next attempt may not."""

    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        self.retry_after = min(int(retry_after), MAX_WAIT_SECONDS) if retry_after.isdecimal() else None


class BadRequest(UserError):
    """The server has refused something in a request's body."""


class RemoteClient(Client):
    batch_size = 2 * CONCURRENT_REQUESTS

    def __init__(self, url: str, api_key: str | None, timeout: float = TIMEOUT_SECONDS) -> None:
        self.url, self.api_key, self.timeout = url, api_key, timeout
        self._abandoned = Event()  # It ends the waits between attempts.
        self._complaints: set[str] = set()  # The fields that the server has named in refusals.

    @cached_property
    def name(self) -> str:
        """The name in the URL, or else the first model that the server lists."""
        return self.url.partition("#")[2] or str(self._call("models")["data"][0]["id"])

    def respond(
        self, chats: Sequence[Conversation], sampling: Sampling, schema: Schema | None = None
    ) -> Iterator[Response]:
        self._abandoned.clear()
        pool = ThreadPoolExecutor(CONCURRENT_REQUESTS)
        copies: dict[str, Iterator[int]] = defaultdict(count)  # With one seed, they would all get the same reply.
        seeds = [None if sampling.seed is None else sampling.seed + 1009 * next(copies[repr(chat)]) for chat in chats]
        try:
            yield from pool.map(
                lambda chat, seed: self._complete(chat, replace(sampling, seed=seed), schema), chats, seeds
            )
        except (LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{self.url} does not respond like OpenAI's API ({error!r}). Check the URL.") from None
        finally:
            self._abandoned.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _complete(self, chat: Conversation, sampling: Sampling, schema: Schema | None) -> Response:
        request = {
            "model": self.name,
            "messages": _to_openai(chat.messages),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "max_tokens": sampling.max_new_tokens + (THINKING_TOKENS if schema or self.is_teacher else 0),
            "seed": sampling.seed,
        }
        # Not every server has these, so they are sent only if the user sets them.
        optional = ("top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
        request |= {name: value for name, value in sampling.given().items() if name in optional}
        if chat.tools:  # vLLM refuses an empty list.
            request["tools"] = chat.tools
        if schema:
            named = {"name": "reply", "schema": schema, "strict": True}
            request["response_format"] = {"type": "json_schema", "json_schema": named}
        choice = self._negotiate(request | (NO_THINKING if schema or self.is_teacher else {}))["choices"][0]
        reply = choice["message"]

        message: Message = {"role": "assistant", "content": THINKING.sub("", reply.get("content") or "")}
        read = (parse_tool_call(json.dumps(sent["function"])) for sent in reply.get("tool_calls") or [])
        if calls := [call for call in read if call]:
            message["tool_calls"] = calls
        return Response(message, choice.get("finish_reason") == "length")

    def _negotiate(self, request: dict[str, Any]) -> Any:
        """Leave out a switch for thinking that the server refuses, and give the limit the name that it asks for."""
        while True:
            known = set(self._complaints)
            sent = {name: value for name, value in request.items() if name not in known}
            if "max_completion_tokens" in known:
                sent["max_completion_tokens"] = sent.pop("max_tokens")
            try:
                return self._call("chat/completions", sent)
            except BadRequest as refusal:
                named = {name for name in (*NO_THINKING, "max_completion_tokens") if name in str(refusal)}
                if named <= known:
                    raise
                self._complaints |= named

    def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        for attempt in range(RETRIES):
            try:
                return self._call_once(route, body)
            except PassingFailure as failure:
                seconds = FIRST_WAIT_SECONDS * 2**attempt if failure.retry_after is None else failure.retry_after
                log.info(f"{failure} Trying again in {seconds} s.")
                if self._abandoned.wait(seconds):
                    raise
        return self._call_once(route, body)

    @cached_property
    def _certificates(self) -> Any:
        """Reading these for each request would take longer than a local server's answer."""
        import httpx

        return httpx.create_ssl_context()

    def _call_once(self, route: str, body: dict[str, Any] | None) -> Any:
        """POST `body` as JSON, or GET if there is none, and return the parsed response."""
        import httpx

        url = f"{self.url.partition('#')[0].rstrip('/')}/{route}"
        headers = {"User-Agent": "kindling", "Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        options: dict[str, Any] = {"headers": headers, "timeout": self.timeout, "follow_redirects": True}
        options["verify"] = self._certificates
        try:
            response = httpx.post(url, content=json.dumps(body), **options) if body else httpx.get(url, **options)
            if response.is_success:
                return response.json()
        except httpx.TimeoutException:
            raise PassingFailure(f"{url} timed out after {self.timeout:g} s.") from None
        except httpx.LocalProtocolError:  # Its message would repeat the key.
            raise UserError("--api_key has a character that no header can hold. Copy it again.") from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise PassingFailure(f"{url} did not return JSON ({error}). Check that the server is running.") from None
        answered = f"{url} answered {response.status_code}: {response.text[:300]!r}."
        if response.status_code in PASSING_STATUSES:
            raise PassingFailure(f"{answered} It is busy or failing.", response.headers.get("Retry-After", ""))
        if response.status_code in (400, 422):
            raise BadRequest(f"{answered} Check the model's name and the sampling flags.")
        raise UserError(f"{answered} Check the URL and --api_key.")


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
