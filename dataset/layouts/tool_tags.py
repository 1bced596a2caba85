"""Read tools, calls and results that are written into the turns between tags, as Hermes and Qwen write them.

A chat template adds its own marks, so these have to go.
"""

import re
from contextlib import suppress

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


def without_tool_tags(conversation: Conversation) -> Conversation:
    """Return the conversation with its tools, calls and results as data. Without any tool, tags are only text."""
    messages = list(conversation.messages)
    tools = conversation.tools
    if messages and messages[0]["role"] == "system" and (listed := _listed_tools(messages[0]["content"])):
        names = {tool["function"]["name"] for tool in tools}
        tools = tools + [tool for tool in listed if tool["function"]["name"] not in names]
        # A sentence about the tags explains a format that the model's template may not have.
        sentences = SENTENCE.findall(TAGGED_BLOCK.sub(r"<\1>", TOOL_LIST.sub("\n", messages[0]["content"])))
        system = "".join(sentence for sentence in sentences if not TAG.search(sentence)).strip()
        messages[:1] = [{"role": "system", "content": system}] if system else []
    if tools or any(message["role"] == "tool" for message in messages):
        messages = [turn for message in messages for turn in _untagged(message)]
    return Conversation(messages, tools)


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
