"""A client for a model that is served through an OpenAI-compatible API."""

import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..chat.reply import parse_tool_call
from ..dataset.records import Conversation
from ..device.errors import UserError
from ..model.inference.sampling import Sampling
from ..model.text.messages import Message

CONCURRENT_REQUESTS = 4
TIMEOUT_SECONDS = 600


def is_url(reference: str) -> bool:
    return reference.startswith(("http://", "https://"))


@dataclass(frozen=True)
class RemoteModel:
    """Calling this with a list of conversations returns the served model's reply to each."""

    url: str  # Such as http://127.0.0.1:11434/v1#qwen3, where the part after the # is the model's name.
    api_key: str | None
    sampling: Sampling

    @cached_property
    def name(self) -> str:
        """The name in the URL, or else the first model that the server lists."""
        return self.url.partition("#")[2] or str(self._call("models")["data"][0]["id"])

    def __call__(self, conversations: Sequence[Conversation]) -> list[Message]:
        pool = ThreadPoolExecutor(CONCURRENT_REQUESTS)
        try:
            return list(pool.map(self._respond, conversations))
        except (LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{self.url} does not respond like OpenAI's API ({error!r}). Check the URL.") from None
        finally:
            pool.shutdown(cancel_futures=True)

    def _respond(self, conversation: Conversation) -> Message:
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
        reply = self._call("chat/completions", request)["choices"][0]["message"]

        message: Message = {"role": "assistant", "content": reply.get("content") or ""}
        read = (parse_tool_call(json.dumps(sent["function"])) for sent in reply.get("tool_calls") or [])
        if calls := [call for call in read if call]:
            message["tool_calls"] = calls
        return message

    def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body` as JSON, or GET if there is none, and return the parsed response."""
        base_url = self.url.partition("#")[0].rstrip("/")
        url = f"{base_url}/{route}"
        try:
            data = json.dumps(body).encode() if body else None
            request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
            if self.api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self.api_key}")
            with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            detail = error.read(300).decode(errors="replace")
            raise UserError(f"{url} answered {error.code}: {detail}. Check the URL and --api_key.") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise UserError(f"{url} did not return JSON ({error}). Check that the server is running.") from None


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
