"""The types of chat messages and tool calls, in the form that transformers' chat templates expect."""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

Role = Literal["system", "user", "assistant", "tool"]
ToolSchema = dict[str, Any]  # {"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}
EXCERPT_LENGTH = 80


# The schema of `kindling.chat`'s calculator, for training data that uses it. A test checks that the two are equal.
CALCULATOR: ToolSchema = {
    "type": "function",
    "function": {
        "name": "calculate_math",
        "description": "Calculate a mathematical expression.",
        "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]},
    },
}


class Function(TypedDict):
    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    type: Literal["function"]
    function: Function


class Message(TypedDict):
    role: Role
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    weight: NotRequired[int]  # 0 marks a reply that is context only, and is not trained on.


def tool_call(name: str, arguments: dict[str, Any]) -> ToolCall:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def with_default_system(messages: Sequence[Message], system: str | None) -> list[Message]:
    """Return the messages, beginning with this system prompt if there is one and they have none of their own."""
    if not system or any(message["role"] == "system" for message in messages):
        return list(messages)
    return [{"role": "system", "content": system}, *messages]


def excerpt(text: str) -> str:
    """Return the start of a text in quotes and on one line, to name it in a message."""
    return repr(text if len(text) <= EXCERPT_LENGTH else text[:EXCERPT_LENGTH] + "...")


def is_valid_text(text: str) -> bool:
    """Return whether `text` can be encoded as UTF-8. JSON can hold a lone surrogate, which cannot."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
