"""The marks that model families write around tool calls and around reasoning."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from . import call_syntax
from .call_syntax import RawCall
from .messages import Function, ToolCall, ToolSchema, tool_call


@dataclass(frozen=True)
class CallFormat:
    """One way to write tool calls. A *block* is the text between `start` and `end`, and holds one call or several."""

    name: str
    start: str  # Empty if the whole reply is the block.
    end: str  # Empty if a block runs to the next one, or to the end of the reply.
    read: Callable[[str, Sequence[ToolSchema]], list[RawCall]]
    write: Callable[[list[Function]], str] | None = None  # For a template that lists tools and has no place for calls.
    inner_marks: tuple[str, ...] = ()

    def parse(self, block: str, tools: Sequence[ToolSchema] = ()) -> list[ToolCall]:
        """Return the calls in a block, or none if it is malformed."""
        try:
            calls = self.read(block.strip(), tools)
            # This raises for NaN, lone surrogates and sets, which Python's parsers accept and JSON does not.
            json.dumps(calls, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, TypeError, RecursionError):
            return []
        if not all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in calls):
            return []
        return [tool_call(name, arguments) for name, arguments in calls]

    def split(self, text: str, finished: bool = True) -> tuple[str, list[str]]:
        """Return a reply's text outside the blocks, and its blocks. An unfinished reply's open block is left out."""
        if not self.start:
            if not text.lstrip().startswith("{") or (finished and not self.parse(text)):
                return text, []
            return "", [text.strip()] if finished else []
        content, *pieces = text.split(self.start)
        blocks = []
        for piece in pieces:
            block, closed, after = piece.partition(self.end) if self.end else (piece, "", "")
            if not (closed or finished):
                break
            blocks.append(block.strip())
            content = content.rstrip() + after
        return content, blocks


class ReasoningMarks(NamedTuple):
    start: str
    end: str
    padding: str = "\n"  # This follows each mark, and precedes `end`.

    def is_in(self, text: str) -> bool:
        return self.start in text or self.end in text


def without_partial_mark(text: str, marks: Sequence[str]) -> str:
    """Return a text that is still growing, without an ending that may turn out to be the start of one of the marks."""
    partial = [size for mark in marks for size in range(1, min(len(mark), len(text) + 1)) if text.endswith(mark[:size])]
    return text[: len(text) - max(partial, default=0)]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_tagged_json(calls: list[Function]) -> str:
    return "\n".join(f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls)


def _write_json_list(calls: list[Function]) -> str:
    return f"<|tool_call|>{_json(calls)}<|/tool_call|>"


def _write_python(calls: list[Function]) -> str:
    written = []
    for call in calls:
        arguments = ", ".join(f"{key}={_json(value)}" for key, value in call["arguments"].items())
        written.append(f"{call['name']}({arguments})")
    return f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"


TAGGED_JSON = CallFormat("json", "<tool_call>", "</tool_call>", call_syntax.read_json, _write_tagged_json)
CALL_FORMATS = (
    TAGGED_JSON,
    CallFormat("xml", "<tool_call>", "</tool_call>", call_syntax.read_xml),
    CallFormat(
        "glm",
        "<tool_call>",
        "</tool_call>",
        call_syntax.read_key_values,
        inner_marks=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    CallFormat("lfm2", "<|tool_call_start|>", "<|tool_call_end|>", call_syntax.read_python, _write_python),
    CallFormat("olmo", "<function_calls>", "</function_calls>", call_syntax.read_python),
    CallFormat("gemma", "<|tool_call>", "<tool_call|>", call_syntax.read_gemma, inner_marks=('<|"|>',)),
    CallFormat(
        "functiongemma", "<start_function_call>", "<end_function_call>", call_syntax.read_gemma, None, ("<escape>",)
    ),
    CallFormat("mistral", "[TOOL_CALLS]", "", call_syntax.read_mistral, inner_marks=("[ARGS]", "[CALL_ID]")),
    CallFormat("phi", "<|tool_call|>", "<|/tool_call|>", call_syntax.read_json, _write_json_list),
    CallFormat("llama", "", "", call_syntax.read_bare_json),
)

THINK_TAGS = ReasoningMarks("<think>", "</think>")
REASONING_MARKS = (
    ReasoningMarks("<|channel>thought", "<channel|>"),
    ReasoningMarks("[THINK]", "[/THINK]", padding=""),
    THINK_TAGS,
)

# Where one of these is a control token, it is still shown in generated text, since a reply is parsed by them.
VISIBLE_MARKS = frozenset(
    [mark for form in CALL_FORMATS for mark in (form.start, form.end, *form.inner_marks) if mark]
    + [mark.removesuffix("thought") for marks in REASONING_MARKS for mark in (marks.start, marks.end)]
)


class ReplyFormat(NamedTuple):
    """How one model writes its replies. The default is the format of Kindling's own template."""

    calls: CallFormat = TAGGED_JSON
    reasoning: ReasoningMarks = THINK_TAGS
    leading_space: bool = False  # Whether a reply begins with white space that is no part of its content.
