"""Evaluate tool use at each conversation's first call: the right tool, valid arguments, and the right answer.

A built-in tool is really run, and the model must go on to state the result that the expected call gives. Any other
tool cannot be run, so there the answer is right when the arguments are the expected ones.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from ..chat.tools import BUILT_IN_TOOLS, Toolbox
from ..dataset.records import Conversation
from ..model.inference.sampling import Sampling
from ..text.messages import Message, ToolCall
from .answers import matches_answers
from .client import Client
from .statistics import Score, proportion

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
TOOLBOX = Toolbox(BUILT_IN_TOOLS)


class Case(NamedTuple):
    prompt: Conversation
    expected: ToolCall
    result: str | None  # What the final reply must state. None unless the call is to a built-in tool and is the last.


def find_case(conversation: Conversation) -> Case | None:
    """Return the test case at a conversation's first tool call, or None if it has no call."""
    messages = conversation.messages
    first = next((index for index, message in enumerate(messages) if message.get("tool_calls")), None)
    if not first or not conversation.tools:
        return None
    call = messages[first]["tool_calls"][0]
    result = TOOLBOX.run(call)
    after = messages[first + 1 : first + 3]
    is_last = len(after) == 2 and after[0]["content"] == result and "tool_calls" not in after[1]
    return Case(Conversation(messages[:first], conversation.tools), call, result if is_last else None)


def measure_tool_calls(client: Client, sampling: Sampling, cases: Sequence[Case]) -> Score:
    """Return the fraction of cases with the right answer, and those with the right tool and with valid arguments."""
    replies = client.ask([case.prompt for case in cases], sampling)
    right_tool = [False] * len(cases)
    valid = [False] * len(cases)
    right_answer = [False] * len(cases)
    follow_ups = {}
    for index, (case, reply) in enumerate(zip(cases, replies, strict=True)):
        calls = reply.get("tool_calls")
        expected = case.expected["function"]
        if not calls or calls[0]["function"]["name"] != expected["name"]:
            continue
        arguments = calls[0]["function"]["arguments"]
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in case.prompt.tools}
        right_tool[index] = True
        valid[index] = matches_schema(arguments, schemas.get(expected["name"]) or {})
        if case.result is None:
            right_answer[index] = arguments == expected["arguments"]
        else:
            results: list[Message] = [{"role": "tool", "content": TOOLBOX.run(call)} for call in calls]
            follow_ups[index] = Conversation([*case.prompt.messages, reply, *results], case.prompt.tools)
    for index, reply in zip(follow_ups, client.ask(list(follow_ups.values()), sampling), strict=True):
        right_answer[index] = matches_answers(reply["content"], [str(cases[index].result)])
    rates = {"right_tool": fmean(right_tool), "valid_arguments": fmean(valid), "right_answer": fmean(right_answer)}
    return proportion("right_answer", right_answer, **rates)


def matches_schema(value: Any, schema: dict[str, Any]) -> bool:
    """Check a value against the parts of JSON Schema that tools use: type, enum, required, properties and items."""
    actual = JSON_TYPES.get(type(value), "null")
    allowed = schema.get("type") or []
    if isinstance(allowed, str):
        allowed = [allowed]
    if allowed and actual not in allowed and not (actual == "integer" and "number" in allowed):
        return False
    properties = schema.get("properties")
    if isinstance(value, dict) and properties is not None:
        complete = value.keys() >= set(schema.get("required") or [])
        return complete and all(key in properties and matches_schema(value[key], properties[key]) for key in value)
    if isinstance(value, list):
        return all(matches_schema(item, schema.get("items") or {}) for item in value)
    return value in schema.get("enum", [value])
