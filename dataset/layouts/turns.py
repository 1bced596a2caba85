"""Normalize the many formats of a conversation's turns and tools to the one that chat templates expect."""

import json
import re
from contextlib import suppress
from typing import Any

from ...text.messages import Message, Role, ToolCall, ToolSchema, tool_call
from ..records import Conversation
from .fields import BadField, Fields, as_answer, as_fields, as_list, as_text, first_present, is_blank, parse_if_string
from .transcripts import split_transcript

SERIALIZED_TURNS = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)
ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "ai", "bot", "model", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
# The keys by which other trainers mark a turn, each with the value that keeps the turn out of the loss.
UNTRAINED_MARKS = {
    **dict.fromkeys(("weight", "loss_weight", "train", "training", "trainable", "loss", "loss_mask"), False),
    "masked": True,
}
TEXT_PART_TYPES = ("text", "input_text", "output_text")
MEDIA_PART = re.compile(r"(input_)?(image|audio|video|file)(_url)?")


def read_turns(value: Any, name: str) -> Conversation:
    """Read OpenAI's `messages`, MiniMind's `conversations` and ShareGPT's from/value turns."""
    turns = [as_fields(turn, f"{name}[{index}]") for index, turn in enumerate(as_list(value, name))]
    messages = [_read_message(turn, f"{name}[{index}]") for index, turn in enumerate(turns)]
    # MiniMind keeps the tools in the system turn, whose content may be empty.
    tools = []
    for turn in turns:
        if given := first_present(turn, "tools", "functions"):
            tools += read_tools(given)
    return Conversation([turn for turn in messages if turn["role"] != "system" or turn["content"].strip()], tools)


def try_read_turns(value: Any, name: str, transcripts: bool = True) -> Conversation | None:
    """Read one turn, a list of turns or a transcript. Return None for anything else, such as text."""
    if not isinstance(value, str):
        if not value or not isinstance(value, list | dict):
            return None
        return read_turns([value] if isinstance(value, dict) else value, name)
    if SERIALIZED_TURNS.match(value):
        with suppress(BadField):  # Then it is text that happens to be JSON.
            return try_read_turns(parse_if_string(value, name), name)
    turns = split_transcript(as_text(value, name)) if transcripts else []
    if not turns:
        return None
    messages: list[Message] = [{"role": ROLES[speaker], "content": text} for speaker, text in turns]
    return Conversation(messages if messages[-1]["content"] else messages[:-1])


def is_reply_turn(value: Any) -> bool:
    """Return whether a value is an assistant's turn, rather than some other object."""
    if not isinstance(value, dict):
        return False
    turn = as_fields(value, "")
    speaker = str(first_present(turn, "role", "from")).strip().lower()
    return ROLES.get(speaker) == "assistant" and bool(turn.keys() & {"content", "value", "tool_calls", "function_call"})


def _without_padding(schema: Any) -> Any:
    """Drop the null fields of a tool's definition. A null means something only as a default or a constant."""
    if isinstance(schema, dict):
        kept = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
        return {key: _without_padding(value) for key, value in kept.items()}
    return [_without_padding(item) for item in schema] if isinstance(schema, list) else schema


def read_tools(value: Any) -> list[ToolSchema]:
    """Read tool definitions, with or without OpenAI's {"type": "function"} wrapper."""
    tools = []
    for entry in _as_items(value, "tools"):
        function = entry.get("function", entry) if isinstance(entry, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadField("tools", "should be a list of function definitions, each with a name")
        tools.append({"type": "function", "function": _without_padding(function)})
    return tools


def _read_message(turn: Fields, name: str) -> Message:
    speaker = as_text(first_present(turn, "role", "from"), f"{name}.role").strip().lower()
    if speaker not in ROLES:
        raise BadField(
            f"{name}.role",
            f"is {repr(speaker[:30]) if speaker else 'missing'}, but should be system, user, assistant or tool",
        )
    if media := next((key for key in ("image", "images", "videos", "audios") if turn.get(key)), None):
        raise BadField(f"{name}.{media}", "is not text, and only text can be used")
    content = first_present(turn, "content", "value")
    calls = first_present(turn, "tool_calls", "function_call")
    if speaker == "function_call":  # ShareGPT keeps the call in the turn's value.
        calls = content
        content = ""
    if not calls and not turn.keys() & {"content", "value", "tools", "functions"}:
        raise BadField(f"{name}.content", "is missing")
    if ROLES[speaker] == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif ROLES[speaker] == "assistant" and isinstance(content, dict) and not _is_parts([content]):
        content = as_answer(content, f"{name}.content")
    message: Message = {"role": ROLES[speaker], "content": _read_content(content, f"{name}.content")}
    if message["role"] != "assistant":
        return message
    if reasoning := as_text(
        first_present(turn, "reasoning_content", "reasoning", "thinking"), f"{name}.reasoning_content"
    ):
        message["reasoning_content"] = reasoning
    if tool_calls := [read_tool_call(call, f"{name}.tool_calls") for call in _as_items(calls, f"{name}.tool_calls")]:
        message["tool_calls"] = tool_calls
    for key, untrained in UNTRAINED_MARKS.items():
        mark = turn.get(key)
        if mark not in (None, 0, 1):
            raise BadField(f"{name}.{key}", f"is {mark!r:.30}, but can only be 0 or 1")
        if mark == untrained:
            message["weight"] = 0
    return message


def _is_parts(content: Any) -> bool:
    """Return whether a turn's content is a list of typed parts, rather than data that happens to be a list."""
    if not isinstance(content, list) or not content or not all(isinstance(part, dict) for part in content):
        return False
    types = [str(part.get("type", "text" if part.keys() == {"text"} else "")) for part in content]
    return all(kind in TEXT_PART_TYPES or MEDIA_PART.fullmatch(kind) for kind in types)


def _read_content(value: Any, name: str) -> str:
    """Return the text of a message's content, which is a string or a list of typed parts.

    A line break goes between two parts, unless white space already keeps them apart.
    """
    if not isinstance(value, list):
        return as_text(value, name)
    parts = [{"text": part} if isinstance(part, str) else as_fields(part, name) for part in value]
    for part in parts:
        if part.get("type", "text") not in TEXT_PART_TYPES or not part.keys() & {"text", "value"}:
            raise BadField(name, f"has a part of type {part.get('type')!r}, and only text can be used")
    text = ""
    for part in parts:
        more = as_text(first_present(part, "text", "value"), name)
        text += f"\n{more}" if text[-1:].strip() and more[:1].strip() else more
    return text


def read_tool_call(value: Any, name: str) -> ToolCall:
    call = as_fields(parse_if_string(value, name), name)
    function = as_fields(call.get("function", call), name)
    arguments = parse_if_string(first_present(function, "arguments", "parameters") or {}, f"{name}.arguments")
    if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
        raise BadField(name, "should give each call a name, and its arguments as a JSON object")
    return tool_call(function["name"], arguments)


def _as_items(value: Any, name: str) -> list[Any]:
    """Return the items of a field that holds a list, a single item or nothing."""
    value = [] if is_blank(value) else parse_if_string(value, name)
    if isinstance(value, list):
        return value
    return [value] if value else []
