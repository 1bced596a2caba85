"""Format one reply as an entry of OpenAI's `choices`, streamed or complete. The deltas add up to the complete reply."""

import json
import uuid
from dataclasses import dataclass, field, replace
from typing import Any

from ...chat.reply import Reply
from ...model.inference.log_probs import ScoredToken
from ...text.tokenizer import Tokenizer
from .engine import Update
from .logprobs import TextLogProbs, chat_logprobs
from .requests import PreparedRequest

Json = dict[str, Any]


@dataclass
class TextChoice:
    """One choice of a /v1/completions response."""

    index: int
    echo: str  # The prompt's text, if the response repeats it.
    logprobs: TextLogProbs | None
    text: str = ""
    finish_reason: str | None = None

    def apply(self, update: Update) -> Json:
        """Record the update, and return the delta to stream."""
        whole = self.echo + update.text
        delta: Json = {"text": whole[len(self.text) :]}
        if self.logprobs:
            delta["logprobs"] = self.logprobs.add(update.scored_prompt, update.scored)
        self.text = whole
        self.finish_reason = update.finish_reason
        return self.to_json() | delta

    def to_json(self) -> Json:
        logprobs = self.logprobs.whole if self.logprobs else None
        return {"index": self.index, "text": self.text, "logprobs": logprobs, "finish_reason": self.finish_reason}


@dataclass
class ChatChoice:
    """One choice of a /v1/chat/completions response."""

    index: int
    request: PreparedRequest
    tokenizer: Tokenizer
    message: Json = field(default_factory=dict)  # Everything that has been streamed so far.
    scored: list[ScoredToken] = field(default_factory=list)
    finish_reason: str | None = None

    def apply(self, update: Update) -> Json | None:
        """Record the update, and return the delta to stream, or None if there is nothing new."""
        request = self.request
        finished = bool(update.finish_reason)
        reply = request.parser.parse(update.text, finished)
        if not request.parallel_calls:  # In some formats, the mark that stops the reply closes a list of calls.
            reply = replace(reply, calls=reply.calls[:1])
        if not finished:
            reply = Reply(reply.reasoning, reply.content)  # Tool calls are held back until the reply is complete.
        message = reply.message()

        delta: Json = {} if self.message else {"role": "assistant", "content": ""}
        for key, text in (("reasoning_content", reply.reasoning), ("content", message["content"])):
            already_sent = self.message.get(key) or ""
            if new_text := text[len(already_sent) :]:
                delta[key] = new_text
        self.message = dict(message)
        self.finish_reason = update.finish_reason

        functions = [call["function"] for call in message.get("tool_calls", [])]
        if functions:
            calls = [_tool_call(function["name"], function["arguments"]) for function in functions]
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
            self.message |= {"content": message["content"] or None, "tool_calls": calls}
            if self.finish_reason == "stop":
                self.finish_reason = "tool_calls"
        self.scored += update.scored
        return self._wrap({"delta": delta}, update.scored) if delta or finished or update.scored else None

    def to_json(self) -> Json:
        return self._wrap({"message": self.message}, self.scored)

    def _wrap(self, content: Json, scored: list[ScoredToken]) -> Json:
        logprobs = None if self.request.options.top_log_probs is None else chat_logprobs(self.tokenizer, scored)
        return {"index": self.index, **content, "logprobs": logprobs, "finish_reason": self.finish_reason}


def _tool_call(name: str, arguments: Json) -> Json:
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
