"""Bring a conversation's tools, calls and results into the one form that chat templates take.

Hermes and Qwen write them into the turns between tags. A chat template adds its own marks, so those have to go.
"""

import json
import re
from contextlib import suppress
from typing import Any

from ...text.messages import Message, ToolSchema
from ...text.reply_format import TAGGED_JSON
from ..records import Conversation
from .fields import BadField
from .turns import read_tool_call, read_tools

TOOL_LIST = re.compile(r"<tools>\s*([\[{].*?)\s*</tools>", re.DOTALL)
RESULT = re.compile(r"\s*<tool_response>\s*(.*?)\s*</tool_response>\s*", re.DOTALL)
TAGGED_BLOCK = re.compile(r"<(tools|tool_call|tool_response)>.*?</\1>", re.DOTALL)
TAG = re.compile(r"</?(tools|tool_call|tool_response)>")
SENTENCE = re.compile(r".+?(?:[.!?]\s+|\n\s*|\Z)", re.DOTALL)


def with_tools(messages: list[Message], tools: list[ToolSchema]) -> Conversation:
    """Return the conversation with its tools, calls and results as data. Without any tool, tags are only text."""
    if messages and messages[0]["role"] == "system" and (listed := _listed_tools(messages[0]["content"])):
        names = {tool["function"]["name"] for tool in tools}
        tools = tools + [tool for tool in listed if tool["function"]["name"] not in names]
        # A sentence about the tags explains a format that the model's template may not have.
        sentences = SENTENCE.findall(TAGGED_BLOCK.sub(r"<\1>", TOOL_LIST.sub("\n", messages[0]["content"])))
        system = "".join(sentence for sentence in sentences if not TAG.search(sentence)).strip()
        messages = [{"role": "system", "content": system}, *messages[1:]] if system else messages[1:]
    if tools or any(message["role"] == "tool" for message in messages):
        messages = [turn for message in messages for turn in _untagged(message)]
    # Data that has been through Arrow has in each call the arguments of all the others, as nulls.
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    for function in (call["function"] for message in messages for call in message.get("tool_calls", [])):
        if isinstance(schema := schemas.get(function["name"]), dict):
            given = function["arguments"].items()
            function["arguments"] = {
                key: value for key, value in given if value is not None or _may_be_null(schema, key)
            }
    return Conversation(messages, tools)


def _may_be_null(schema: dict[str, Any], name: str) -> bool:
    properties = schema.get("properties")
    declared = properties.get(name) if isinstance(properties, dict) else None
    required = schema.get("required")
    return (isinstance(required, list) and name in required) or "null" in json.dumps(declared or {}, default=str)


def _listed_tools(system: str) -> list[ToolSchema]:
    """Return the tools that a system prompt lists: as one value, or one to a line."""
    if found := TOOL_LIST.search(system):
        for entries in ([found[1]], found[1].splitlines()):
            with suppress(BadField):  # Then it is prose, which stays.
                return [tool for entry in entries for tool in read_tools(entry)]
    return []


def _untagged(message: Message) -> list[Message]:
    text = message["content"]
    if message["role"] in ("tool", "user") and RESULT.match(text) and not RESULT.sub("", text):
        return [{"role": "tool", "content": result} for result in RESULT.findall(text)]
    if message["role"] == "assistant" and TAGGED_JSON.start in text:
        content, blocks = TAGGED_JSON.split(text)
        with suppress(BadField):  # Then the reply only speaks of the tag.
            calls = [read_tool_call(block, "tool_call") for block in blocks]
            return [{**message, "content": content.strip(), "tool_calls": message.get("tool_calls", calls)}]
    return [message]
