"""Split a reply's text into reasoning, content and tool calls. This undoes what the chat template writes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..text.dialect import dialect_of
from ..text.messages import Message, ToolCall, ToolSchema
from ..text.reply_format import TAGGED_JSON, CallFormat, ReplyFormat, without_partial_mark
from ..text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ReplyParts:
    reasoning: str = ""
    content: str = ""
    calls: list[str] = field(default_factory=list)  # Each call as JSON, or as the model wrote it if it is malformed.
    call_format: CallFormat = TAGGED_JSON

    def message(self) -> Message:
        """Return the reply as a message. A call that cannot be parsed stays in the content, as text."""
        parts = [self.content] if self.content else []
        calls = []
        for text in self.calls:
            if call := parse_tool_call(text):
                calls.append(call)
            else:
                parts.append(f"{self.call_format.start}\n{text}\n{self.call_format.end}")
        message: Message = {"role": "assistant", "content": "\n".join(parts)}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if calls:
            message["tool_calls"] = calls
        return message


@dataclass(frozen=True)
class ReplyParser:
    """Parses the replies to one prompt, in the format of one model."""

    form: ReplyFormat = field(default_factory=ReplyFormat)
    thinking: bool = False  # Whether the prompt has opened the reasoning.
    tools: Sequence[ToolSchema] | None = None  # With None, calls are left in the content.

    @classmethod
    def after(cls, tokenizer: Tokenizer, prompt: Sequence[int], tools: Sequence[ToolSchema] = ()) -> "ReplyParser":
        """Return the parser for replies to `prompt`, which offers these tools."""
        form = dialect_of(tokenizer).reply_format if tokenizer.template else ReplyFormat()
        ending = b"".join(tokenizer.output_bytes[token] for token in prompt[-24:])
        return cls(form, ending.rstrip().endswith(form.reasoning.start.encode()), tools or None)

    def parse(self, text: str, finished: bool = True) -> ReplyParts:
        """Parse a reply, or as much of it as has been generated.

        Each part of an unfinished reply is a prefix of what it will be, so a stream can send whatever has been added.
        """
        start, end, _ = self.form.reasoning
        reasoning = ""
        if self.thinking or text.lstrip().startswith(start):
            if not self.thinking:
                text = text.lstrip().removeprefix(start)
            reasoning, closed, text = text.partition(end)
            if not (closed or finished):
                reasoning = without_partial_mark(reasoning, [end])
            reasoning = reasoning.strip()
            text = text.lstrip("\n")
        elif not finished and start.startswith(text.lstrip()):
            return ReplyParts()
        if self.form.leading_space:
            text = text.lstrip()
        if self.tools is None:
            return ReplyParts(reasoning, text)

        call_format = self.form.calls
        if not finished:
            text = without_partial_mark(text, [call_format.start])
        content, blocks = call_format.split(text, finished)
        calls = []
        for block in blocks:
            parsed = call_format.parse(block, self.tools)
            calls += [json.dumps(call["function"], ensure_ascii=False) for call in parsed] or [block]
        return ReplyParts(reasoning, content if finished and not blocks else content.rstrip(), calls, call_format)


def parse_tool_call(text: str) -> ToolCall | None:
    """Parse one of a reply's `calls`. Return None if it is not a valid call."""
    calls = TAGGED_JSON.parse(text)
    return calls[0] if len(calls) == 1 else None
