"""The many spellings of a conversation's turns and tools, read into one."""

import json
import re
from contextlib import suppress
from typing import Any

from ...model.messages import Message, Role, ToolCall, ToolSchema, tool_call
from ..fields import BadField, Fields, as_fields, as_list, as_text, decoded, first_of, is_blank
from ..records import Conversation

SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
STORED_TURNS = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)
ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "ai", "bot", "model", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}


def read_turns(value: Any, name: str) -> Conversation:
    """OpenAI's `messages`, MiniMind's `conversations` and ShareGPT's from/value turns."""
    turns = [as_fields(turn, f"{name}[{index}]") for index, turn in enumerate(as_list(value, name))]
    messages = [_message(turn, f"{name}[{index}]") for index, turn in enumerate(turns)]
    # MiniMind keeps the tools in the system turn, whose content may be empty.
    tools = [tool for turn in turns if (given := first_of(turn, "tools", "functions")) for tool in read_tools(given)]
    return Conversation([turn for turn in messages if turn["role"] != "system" or turn["content"].strip()], tools)


def turns_in(value: Any, name: str, transcripts: bool = True) -> Conversation | None:
    """Those in a field that may as well hold plain text: one turn, a list of them, or a Human/Assistant transcript."""
    if not isinstance(value, str):
        is_turns = isinstance(value, list | dict) and value
        return read_turns([value] if isinstance(value, dict) else value, name) if is_turns else None
    if STORED_TURNS.match(value):
        with suppress(BadField):  # Then it is text that happens to be JSON.
            return turns_in(decoded(value, name), name)
    if not (transcripts and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value):
        return None
    pieces = SPEAKER.split(as_text(value, name))[1:]
    turns = zip(pieces[::2], map(str.strip, pieces[1::2]), strict=True)
    messages: list[Message] = [{"role": ROLES[speaker.lower()], "content": text} for speaker, text in turns]
    return Conversation(messages if messages[-1]["content"] else messages[:-1])


def read_tools(value: Any) -> list[ToolSchema]:
    tools = []
    for entry in _one_or_more(value, "tools"):
        function = entry.get("function", entry) if isinstance(entry, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadField("tools", "should be a list of function definitions, each with a name")
        tools.append({"type": "function", "function": function})
    return tools


def _message(turn: Fields, where: str) -> Message:
    speaker = as_text(first_of(turn, "role", "from"), f"{where}.role").strip().lower()
    if speaker not in ROLES:
        raise BadField(
            f"{where}.role",
            f"is {repr(speaker[:30]) if speaker else 'missing'}, but should be system, user, assistant or tool",
        )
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
    if tool_calls := [_call(call, f"{where}.tool_calls") for call in _one_or_more(calls, f"{where}.tool_calls")]:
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


def _one_or_more(value: Any, where: str) -> list[Any]:
    value = [] if is_blank(value) else decoded(value, where)
    return value if isinstance(value, list) else [value] if value else []
