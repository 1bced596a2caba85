"""The many spellings of a conversation's turns and tools, read into one."""

import json
from typing import Any

from ..model.messages import Message, Role, ToolCall, ToolSchema, tool_call
from .fields import BadField, Fields, as_fields, as_text, decoded, first_of
from .records import Conversation

ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}


def read_conversation(row: Fields, key: str) -> Conversation:
    """OpenAI's `messages`, MiniMind's `conversations` and ShareGPT's from/value turns."""
    turns = decoded(row[key], key)
    if not isinstance(turns, list):
        raise BadField(key, "should be a list of turns, each with a role and content")
    fields = [as_fields(turn, f"{key}[{index}]") for index, turn in enumerate(turns)]
    messages = [_message(turn, f"{key}[{index}]") for index, turn in enumerate(fields)]
    # MiniMind keeps the tools in the system turn, whose content may be empty.
    tools = [tool for holder in (row, *fields) for tool in read_tools(first_of(holder, "tools", "functions"))]
    messages = [message for message in messages if message["role"] != "system" or message["content"].strip()]
    return Conversation(with_system(row, messages), tools)


def with_system(row: Fields, messages: list[Message]) -> list[Message]:
    system = as_text(first_of(row, "system", "system_prompt"), "system")
    if not system.strip() or any(message["role"] == "system" for message in messages):
        return messages
    return [{"role": "system", "content": system}, *messages]


def read_tools(value: Any) -> list[ToolSchema]:
    tools = []
    for entry in _as_list(value, "tools"):
        function = entry.get("function", entry) if isinstance(entry, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadField("tools", "should be a list of function definitions, each with a name")
        tools.append({"type": "function", "function": function})
    return tools


def _message(turn: Fields, where: str) -> Message:
    speaker = as_text(first_of(turn, "role", "from"), f"{where}.role").strip().lower()
    if speaker not in ROLES:
        raise BadField(f"{where}.role", f"is {speaker!r}, but should be system, user, assistant or tool")
    content, calls = first_of(turn, "content", "value"), first_of(turn, "tool_calls", "function_call")
    if speaker == "function_call":
        content, calls = "", content
    if not calls and not turn.keys() & {"content", "value", "tools", "functions"}:
        raise BadField(f"{where}.content", "is missing")
    if speaker in ("tool", "function", "observation") and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": ROLES[speaker], "content": _content(content, f"{where}.content")}
    if message["role"] != "assistant":
        return message
    if reasoning := as_text(first_of(turn, "reasoning_content", "reasoning", "thinking"), f"{where}.reasoning_content"):
        message["reasoning_content"] = reasoning
    if tool_calls := [_call(call, f"{where}.tool_calls") for call in _as_list(calls, f"{where}.tool_calls")]:
        message["tool_calls"] = tool_calls
    weight = first_of(turn, "weight", "loss_weight")
    if weight not in (None, 0, 1):
        raise BadField(f"{where}.weight", f"is {weight!r}, but can only be 0 or 1")
    if weight == 0:
        message["weight"] = 0
    return message


def _content(value: Any, where: str) -> str:
    """A string, or a list of typed parts."""
    if not isinstance(value, list):
        return as_text(value, where)
    parts = [{"text": part} if isinstance(part, str) else as_fields(part, where) for part in value]
    for part in parts:
        if part.get("type", "text") not in ("text", "input_text", "output_text") or not part.keys() & {"text", "value"}:
            raise BadField(where, f"has a part of type {part.get('type')!r}, and only text can be used")
    return "".join(as_text(first_of(part, "text", "value"), where) for part in parts)


def _call(value: Any, where: str) -> ToolCall:
    call = as_fields(decoded(value, where), where)
    function = as_fields(call.get("function", call), where)
    arguments = decoded(first_of(function, "arguments", "parameters") or {}, f"{where}.arguments")
    if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
        raise BadField(where, "should give each call a name, and its arguments as a JSON object")
    return tool_call(function["name"], arguments)


def _as_list(value: Any, where: str) -> list[Any]:
    value = decoded(value or [], where)
    return value if isinstance(value, list) else [value] if value else []
