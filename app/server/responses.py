"""/v1/responses, as a translation to and from a chat request. Nothing is stored, so a request has its whole input."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from itertools import count, takewhile
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field, field_validator, model_validator

from ...base.errors import UserError
from ...chat.conversation import read_messages
from ...chat.json_schema import Schema
from ...text.dialect import QUESTION
from .engine import GenerationFailed
from .requests import ChatRequest
from .writer import CompletionWriter, Json

STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt")
ECHOED_FIELDS = ("instructions", "temperature", "top_p", "max_output_tokens", "metadata", "text", "reasoning")
# For each text of a chat message: the type of the item that holds it, and that of the item's one part.
TEXT_ITEMS = {"reasoning_content": ("reasoning", "reasoning_text"), "content": ("message", "output_text")}
ID_PREFIXES = {"response": "resp", "reasoning": "rs", "message": "msg", "function_call": "fc"}


class TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    content: dict[str, Any] | None = Field(default=None, alias="schema")


class TextOptions(BaseModel):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesRequest(ChatRequest):
    """The body of a /v1/responses request."""

    SCHEMA_PLACE: ClassVar[str] = "text.format.schema"

    messages: list[dict[str, Any]] = Field(alias="input", min_length=1, max_length=2048)
    max_completion_tokens: int | None = Field(None, alias="max_output_tokens", ge=1)
    n: Literal[1] = 1
    instructions: str = ""
    text: TextOptions = TextOptions()
    include: list[str] = []
    echoed: Json = {}  # What the response repeats, as the client wrote it.

    @model_validator(mode="before")
    @classmethod
    def _note_what_is_echoed(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name in filter(fields.get, STATEFUL_FIELDS):
            raise ValueError(f"{name} is not supported, since this server stores nothing. Send the whole input")
        echoed = {name: fields.get(name) for name in ECHOED_FIELDS}
        defaults = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        echoed |= {name: default if fields.get(name) is None else fields[name] for name, default in defaults.items()}
        json.dumps(echoed, allow_nan=False)  # Its ValueError refuses what the response could not repeat.
        match fields.get("input"):
            case [*_, {"status": "completed"}]:  # One agent's finished reply is the next one's input, and no prefill.
                fields = {"continue_final_message": False} | fields
        return fields | {"echoed": echoed}

    @field_validator("messages", mode="before")
    @classmethod
    def _items_as_messages(cls, items: Any) -> Any:
        if isinstance(items, str):
            return [{"role": "user", "content": items}]
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise ValueError("must be a text, or a list of items")
        messages: list[Json] = []
        for message in map(_as_message, items):
            # A reply comes as several items, in this order: its reasoning, its text, and each of its calls.
            last = messages[-1] if messages else {}
            is_reply = last.get("role") == message["role"] == "assistant" and "reasoning_content" not in message
            if is_reply and "tool_calls" in message:
                last.setdefault("tool_calls", []).extend(message["tool_calls"])
            elif is_reply and not (last["content"] or "tool_calls" in last):
                last |= message
            else:
                messages.append(message)
        return messages

    @field_validator("tools")
    @classmethod
    def _only_functions(cls, tools: list[Json]) -> list[Json]:
        for tool in tools:
            if tool.get("type") != "function":
                raise ValueError(
                    f"has one of type {tool.get('type')!r:.50}, and only functions are supported. Turn it off"
                )
        return [{name: value for name, value in tool.items() if name != "type"} for tool in tools]

    @model_validator(mode="after")
    def _as_chat(self) -> "ResponsesRequest":
        # Some templates take only one system message, and agents send both instructions and a developer's message.
        opening = list(takewhile(lambda message: message["role"] in ("system", "developer"), self.messages))
        texts = [each["content"] for each in read_messages([*opening, QUESTION])[0][:-1]]
        system = "\n\n".join(filter(None, [self.instructions, *texts]))
        self.messages[: len(opening)] = [{"role": "system", "content": system}] if system else []
        self.logprobs |= "message.output_text.logprobs" in self.include or bool(self.top_logprobs)
        return self

    def required_schema(self) -> Schema | None:
        form = self.text.format or TextFormat()
        if (form.type == "json_schema") != (form.content is not None):
            raise UserError('text.format needs a schema if its type is "json_schema", and none otherwise')
        return {"text": super().required_schema(), "json_object": {"type": "object"}}.get(form.type, form.content)


def _as_message(item: Json) -> Json:
    match item:
        case {"type": "function_call", "name": name, "arguments": arguments}:
            call = {"id": item.get("call_id"), "name": name, "arguments": arguments}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        case {"type": "function_call_output", "output": output}:
            return {"role": "tool", "content": output, "tool_call_id": item.get("call_id")}
        case {"type": "reasoning"}:
            parts = item.get("content") or item.get("summary")
            texts = (
                [str(part.get("text", "")) for part in parts if isinstance(part, dict)] if type(parts) is list else []
            )
            return {"role": "assistant", "content": "", "reasoning_content": "\n".join(texts)}
        case {"role": role, "content": content} if item.get("type", "message") == "message":
            return {"role": role, "content": content}
    kinds = "a whole message, reasoning, function_call or function_call_output"
    raise ValueError(f"has an item of type {item.get('type', 'message')!r:.50}, but each must be {kinds}")


class ResponsesWriter(CompletionWriter):
    """Turns a chat reply's deltas into events. The last event holds the whole response."""

    _request: ResponsesRequest

    async def whole(self) -> Json:
        *_, last = [event async for event in self._events()]
        response: Json = last["response"]
        return response

    async def stream(self) -> AsyncIterator[str]:
        numbers = count()

        def written(event: Json) -> str:
            return f"event: {event['type']}\ndata: {json.dumps(event | {'sequence_number': next(numbers)})}\n\n"

        try:
            async for event in self._events():
                yield written(event)
        except (GenerationFailed, UserError) as error:  # Status 200 has been sent, so the error goes into the stream.
            code = "invalid_prompt" if isinstance(error, UserError) else "server_error"
            yield written(self._with_status("failed", error={"code": code, "message": str(error)}))

    async def _events(self) -> AsyncIterator[Json]:
        self._output: list[Json] = []
        self._response = self._request.echoed | self._sources | {"id": _new_id("response"), "object": "response"}
        self._response |= {"created_at": int(time.time()), "model": self._header["model"], "store": False}
        self._response |= {"output": self._output, "error": None, "incomplete_details": None, "usage": None}
        yield self._with_status("in_progress") | {"type": "response.created"}
        yield self._with_status("in_progress")
        async for choice in self._choices():
            for event in self._add(choice):
                yield event
        is_cut_off = choice["finish_reason"] == "length"
        status = "incomplete" if is_cut_off else "completed"
        for event in self._end_item(status):
            yield event
        details = {"reason": "max_output_tokens"} if is_cut_off else None
        yield self._with_status(status, incomplete_details=details, usage=self._usage())

    def _with_status(self, status: str, **fields: Any) -> Json:
        return {"type": f"response.{status}", "response": self._response | fields | {"status": status}}

    def _add(self, choice: Json) -> Iterator[Json]:
        """Yield the events for one more piece of the reply. Each has to be written before the next is made."""
        message = choice.get("delta") or choice.get("message") or {}
        calls, logprobs = message.get("tool_calls", []), (choice["logprobs"] or {}).get("content", [])
        for key, (kind, part_type) in TEXT_ITEMS.items():
            is_open = bool(self._output) and self._output[-1]["type"] == kind
            is_empty_reply = kind == "message" and choice["finish_reason"] and not (calls or self._output)
            if not (text := message.get(key) or "") and not is_empty_reply:
                continue
            if not is_open:
                yield from self._begin_text(kind, part_type)
            (part,) = self._output[-1]["content"]
            part["text"] += text
            part.get("logprobs", []).extend(logprobs)
            yield self._event(f"{part_type}.delta", content_index=0, delta=text, logprobs=logprobs)
        for call in calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            yield from self._begin_item("function_call", call_id=call["id"], name=name, arguments="")
            self._output[-1]["arguments"] = arguments
            yield self._event("function_call_arguments.delta", delta=arguments)

    def _begin_text(self, kind: str, part_type: str) -> Iterator[Json]:
        part: Json = {"type": part_type, "text": ""}
        if kind == "message":
            part |= {"annotations": [], "logprobs": []}
            yield from self._begin_item(kind, content=[], role="assistant")
        else:
            yield from self._begin_item(kind, content=[], summary=[])
        self._output[-1]["content"].append(part)
        yield self._event("content_part.added", content_index=0, part=part)

    def _begin_item(self, kind: str, **fields: Any) -> Iterator[Json]:
        yield from self._end_item("completed")
        self._output.append({"id": _new_id(kind), "type": kind, "status": "in_progress", **fields})
        yield self._event("output_item.added", item=self._output[-1])

    def _end_item(self, status: str) -> Iterator[Json]:
        for item in self._output[-1:]:
            item["status"] = status
            if item["type"] == "function_call":
                yield self._event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
            for part in item.get("content", ()):
                logprobs = part.get("logprobs", [])
                yield self._event(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=logprobs)
                yield self._event("content_part.done", content_index=0, part=part)
            yield self._event("output_item.done", item=item)

    def _event(self, kind: str, **fields: Any) -> Json:
        place = {"output_index": len(self._output) - 1, "item_id": self._output[-1]["id"]}
        return {"type": f"response.{kind}", **place, **fields}

    def _usage(self) -> Json:
        usage, (exchange,) = super()._usage(), self._submission.exchanges
        thought = len(exchange.scheduler.model.tokenizer.encode(exchange.parts.reasoning))
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": min(thought, usage["completion_tokens"])},
            "total_tokens": usage["total_tokens"],
        }


def _new_id(kind: str) -> str:
    return f"{ID_PREFIXES[kind]}_{uuid.uuid4().hex}"
