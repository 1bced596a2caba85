"""A reply in OpenAI's shapes: as the pieces of a stream, and whole. The pieces add up to the whole."""

import json
import uuid
from dataclasses import dataclass, field
from typing import Any

from ...chat.reply import Reply, parse_reply
from .engine import Update
from .requests import Prepared

Json = dict[str, Any]


@dataclass
class TextChoice:
    index: int
    text: str = ""
    finish: str | None = None

    def take(self, update: Update) -> Json | None:
        """The piece to stream, if there is anything new."""
        added, self.text, self.finish = update.text[len(self.text) :], update.text, update.finish
        return self.whole() | {"text": added}

    def whole(self) -> Json:
        return {"index": self.index, "text": self.text, "logprobs": None, "finish_reason": self.finish}


@dataclass
class ChatChoice:
    index: int
    request: Prepared
    message: Json = field(default_factory=dict)
    finish: str | None = None

    def take(self, update: Update) -> Json | None:
        request = self.request
        reply = parse_reply(request.opening + update.text, bool(update.finish), request.thinking, request.tools)
        message = (reply if update.finish else Reply(reply.reasoning, reply.content)).message()
        delta: Json = {} if self.message else {"role": "assistant", "content": ""}
        for name, text in (("reasoning_content", reply.reasoning), ("content", message["content"])):
            if added := text[len(self.message.get(name) or "") :]:
                delta[name] = added
        self.message, self.finish = dict(message), update.finish
        if calls := [
            _call(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])
        ]:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
            self.message |= {"content": message["content"] or None, "tool_calls": calls}
            self.finish = "tool_calls" if update.finish == "stop" else update.finish
        return self._around({"delta": delta}) if delta or self.finish else None

    def whole(self) -> Json:
        return self._around({"message": self.message})

    def _around(self, content: Json) -> Json:
        return {"index": self.index, **content, "logprobs": None, "finish_reason": self.finish}


def _call(name: str, arguments: Json) -> Json:
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
