"""Write replies in the shapes of OpenAI's two completion routes. A stream's deltas add up to the complete response."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from ...base.errors import UserError
from ..listening import error_body
from .engine import GenerationFailed, Submission, Update
from .logprobs import chat_logprobs, spell, text_logprobs
from .requests import ChatRequest, TextRequest

Json = dict[str, Any]

MESSAGE_KEYS = {"reasoning": "reasoning_content", "content": "content"}  # By the kind of event.


class CompletionWriter:
    """Turns the updates of a submission into a response, either streamed or complete."""

    def __init__(self, request: ChatRequest | TextRequest, submission: Submission, model_name: str) -> None:
        self._request = request
        self._submission = submission
        prefix, kind = "cmpl", "text_completion"
        if isinstance(request, ChatRequest):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion"
        response_id = f"{prefix}-{uuid.uuid4().hex}"
        self._header = {"id": response_id, "object": kind, "created": int(time.time()), "model": model_name}
        self._sources: Json = {}
        if (passages := submission.prompts[0].passages) is not None:
            self._sources = {"sources": [each._asdict() | {"source": each.source} for each in passages]}

    async def whole(self) -> Json:
        """Wait until every choice has finished, and return the complete response."""
        choices = sorted([choice async for choice in self._choices()], key=lambda choice: choice["index"])
        return self._header | {"choices": choices, "usage": self._usage()} | self._sources

    async def stream(self) -> AsyncIterator[str]:
        """Yield the response as server-sent events."""
        first_only = self._sources
        try:
            async for choice in self._choices():
                yield _server_sent_event(self._header | {"choices": [choice]} | first_only)
                first_only = {}
            if self._request.stream_options.include_usage:
                yield _server_sent_event(self._header | {"choices": [], "usage": self._usage()})
        except (GenerationFailed, UserError) as error:  # Status 200 has been sent, so the error goes into the stream.
            yield _server_sent_event(error_body(400 if isinstance(error, UserError) else 500, str(error)))
        yield "data: [DONE]\n\n"

    async def _choices(self) -> AsyncIterator[Json]:
        """Yield an entry of `choices` for each update that has something to tell."""
        request = self._request
        async for update in self._submission.updates():
            fields = (
                _chat_choice(request, update) if isinstance(request, ChatRequest) else _text_choice(request, update)
            )
            if any(fields.values()) or update.finish:
                yield {"index": update.choice, "logprobs": None, "finish_reason": update.finish} | fields

    def _usage(self) -> Json:
        """Count the tokens. A prompt that has several choices counts once."""
        completions, n = [exchange.completion for exchange in self._submission.exchanges], self._request.n
        by_prompt = [completions[start : start + n] for start in range(0, len(completions), n)]
        read = sum(len(group[0].prompt) for group in by_prompt)
        cached = sum(min(completion.reused for completion in group) for group in by_prompt)
        generated = sum(len(completion.ids) for completion in completions)
        usage: Json = {"prompt_tokens": read, "completion_tokens": generated, "total_tokens": read + generated}
        return usage | {"prompt_tokens_details": {"cached_tokens": cached}}


def _chat_choice(request: ChatRequest, update: Update) -> Json:
    """Return the fields of a /v1/chat/completions choice. Tool calls are held back until the reply is complete."""
    exchange = update.exchange
    message: Json = {} if update.tokens.start else {"role": "assistant", "content": ""}
    message |= {MESSAGE_KEYS[kind]: text for kind, text in update.events if kind in MESSAGE_KEYS}
    fields: Json = {"delta" if request.stream else "message": message}
    if request.logprobs:
        fields["logprobs"] = chat_logprobs(exchange.scheduler.model.tokenizer, exchange.completion, update.tokens)
    if not update.finish:
        return fields
    if malformed_calls := exchange.text.removeprefix(exchange.parts.content):
        message["content"] = message.get("content", "") + malformed_calls
    if calls := exchange.messages[0].get("tool_calls"):
        message["tool_calls"] = []
        for index, call in enumerate(calls):
            function = {**call["function"], "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
            written = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
            message["tool_calls"].append({"index": index, **written} if request.stream else written)
        if not request.stream:
            message["content"] = message["content"] or None
        if update.finish == "stop":
            fields["finish_reason"] = "tool_calls"
    return fields


def _text_choice(request: TextRequest, update: Update) -> Json:
    """Return the fields of a /v1/completions choice. With `echo`, its text begins with the prompt."""
    tokenizer = update.exchange.scheduler.model.tokenizer
    prompt = request.prompt[update.choice // request.n] if request.echo else ""
    echo = prompt if isinstance(prompt, str) else spell(tokenizer, prompt)
    text = "".join(text for kind, text in update.events if kind == "content")
    fields: Json = {"text": text if update.tokens.start else echo + text}
    if request.logprobs is not None:
        fields["logprobs"] = text_logprobs(tokenizer, update.exchange.completion, update.tokens, echo)
    return fields


def _server_sent_event(value: object) -> str:
    return f"data: {json.dumps(value)}\n\n"  # The JSON is ASCII, because some clients treat U+2028 as a line break.
