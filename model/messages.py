"""Conversations, in the form that transformers' chat templates expect."""

from typing import Any, Literal, NotRequired, TypedDict

Role = Literal["system", "user", "assistant", "tool"]
ToolSchema = dict[str, Any]  # {"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}


# The calculator as `kindling.chat` offers it, for data that teaches its use. A test holds the two equal.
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


def is_valid_text(text: str) -> bool:
    """JSON can spell half of a surrogate pair, which is no character and has no bytes."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
