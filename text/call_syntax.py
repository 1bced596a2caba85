"""Read the text between a tool call's marks, in each syntax that model families write.

A reader returns the name and the arguments of each call in the text, and raises `ValueError` if it is malformed.
"""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from .messages import ToolSchema

RawCall = tuple[Any, Any]  # A name and its arguments, whose types have not been checked yet.

PYTHON_TOKEN = re.compile(
    r"""(?P<string>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
    r"|(?<![\w.-])(?P<word>[\w.-]+)\s*(?P<then>[(=]?)"
    r"|(?P<open>\()|\)\s*,?",
    re.DOTALL,
)
PYTHON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}


def read_json(text: str, tools: Sequence[ToolSchema] = ()) -> list[RawCall]:
    """Read {"name": ..., "arguments": {...}}, or a list of them. Llama 3 says "parameters" for "arguments"."""
    value = json.loads(text)
    calls = []
    for call in value if isinstance(value, list) else [value]:
        if not isinstance(call, dict):
            raise ValueError("A call is a JSON object.")
        arguments = call.get("arguments", call.get("parameters", {}))
        calls.append((call.get("name"), json.loads(arguments) if isinstance(arguments, str) else arguments))
    return calls


def read_bare_json(text: str, tools: Sequence[ToolSchema] = ()) -> list[RawCall]:
    """Read Llama 3's call. It has no marks, so only its keys tell it from an answer that is JSON."""
    value = json.loads(text)
    if not isinstance(value, dict) or not value.keys() & {"parameters", "arguments"}:
        raise ValueError("This is an answer.")
    return read_json(text)


def read_mistral(text: str, tools: Sequence[ToolSchema] = ()) -> list[RawCall]:
    """Read name[ARGS]{...}, or the JSON list that Mistral's older models write."""
    if text.startswith("["):
        return read_json(text)
    head, _, arguments = text.partition("[ARGS]")
    return [(head.partition("[CALL_ID]")[0], json.loads(arguments))]


def read_python(text: str, tools: Sequence[ToolSchema] = ()) -> list[RawCall]:
    """Read name(key=value, ...), one to a line or in a list. Nothing is run.

    Each call is first rewritten as the literal ["name", {"key": value}], because a tool may have a name that Python
    does not allow, such as get-time, or an argument called `from`.
    """
    closers: list[str] = []

    def to_literal(token: re.Match[str]) -> str:
        if token["string"]:
            return token["string"].replace("\n", "\\n")
        if token["then"] == "(":
            closers.append("}],")
            return f'["{token["word"]}", {{'
        if token["then"] == "=":
            return f'"{token["word"]}":'
        if token["word"]:
            return PYTHON_CONSTANTS.get(token["word"], token[0])
        if token["open"]:
            closers.append("],")
            return "["
        return closers.pop() if closers else ")"

    literal = PYTHON_TOKEN.sub(to_literal, text)
    try:
        calls = ast.literal_eval(literal if text.startswith("[") else f"[{literal}]")
        return [(name, arguments) for name, arguments in calls]
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError("This is not a Python call with literal arguments.") from error


def read_gemma(text: str, tools: Sequence[ToolSchema] = ()) -> list[RawCall]:
    """Read call:name{key:value,...}. This is JSON with bare keys, and with a token of its own for the quotes."""
    call = re.fullmatch(r"call:([^{]+)(\{.*\})", text, re.DOTALL)
    if not call:
        raise ValueError("A call begins with call:name{.")
    pieces = re.split(r'<\|"\|>|<escape>', call[2])
    for index, piece in enumerate(pieces):
        if index % 2:
            pieces[index] = json.dumps(piece)
        else:
            piece = re.sub(r'([{,])([^{}\[\],:"]+):', lambda key: f"{key[1]}{json.dumps(key[2].strip())}:", piece)
            pieces[index] = re.sub(r"(?<=[:,\[])None\b", "null", piece)
    return [(call[1], json.loads("".join(pieces)))]


def read_elements(call_pattern: str, argument_pattern: str, text: str, tools: Sequence[ToolSchema]) -> list[RawCall]:
    """Read a name and its arguments' elements. Their values have no quotes, so the tool's schema gives their types."""
    call = re.fullmatch(call_pattern, text, re.DOTALL)
    argument = re.compile(argument_pattern, re.DOTALL)
    if not call or argument.sub("", call[2]).strip():
        raise ValueError("A call is a name and its arguments, with no text between them.")
    function: dict[str, Any] = next((tool["function"] for tool in tools if tool["function"]["name"] == call[1]), {})
    properties = _member(_member(function, "parameters"), "properties")
    return [(call[1], {key: _typed(value, _member(properties, key)) for key, value in argument.findall(call[2])})]


# These are the elements of Qwen3.5, and those of GLM.
read_xml = partial(read_elements, r"<function=([^>]+)>(.*)</function>", r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>")
read_key_values = partial(read_elements, r"([\w.-]+)(.*)", r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>")


def _member(schema: dict[str, Any], key: str) -> dict[str, Any]:
    value = schema.get(key)
    return value if isinstance(value, dict) else {}


def takes_text(schema: Mapping[str, Any]) -> bool:
    """Return whether an argument that has no quotes is a string, as it stands."""
    types = _types(schema)
    return "'string'" in types and "'array'" not in types and "'object'" not in types


def _types(schema: Mapping[str, Any]) -> str:
    return str([schema.get("type"), schema.get("anyOf"), schema.get("oneOf")])


def _typed(text: str, schema: dict[str, Any]) -> Any:
    """Return the value that `text` spells, in JSON or in Python, unless the schema asks for a string."""
    is_null = text in ("null", "None") and "'null'" in _types(schema)
    if takes_text(schema) and not is_null:
        return text
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, MemoryError):
            continue
    return text
