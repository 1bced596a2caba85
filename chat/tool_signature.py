"""Derive a tool's JSON schema from its Python signature, and check a model's arguments against that schema.

Both the schema and the error messages go into prompts, so their order and wording must not depend on a library.
"""

import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any, Literal

from ..base.errors import UserError
from ..text.messages import ToolSchema

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?")


def tool_schema(function: Callable[..., Any]) -> ToolSchema:
    """Return what a model is shown of a function: its name, its docstring, and the types of its parameters."""
    name = function.__name__
    description, _, args_section = (inspect.getdoc(function) or "").partition("\nArgs:")
    if not description.strip() or inspect.iscoroutinefunction(function):
        raise UserError(f"The tool {name} must be a plain function with a docstring that tells the model what it does.")
    descriptions = dict(re.findall(r"^\s+(\w+)(?: \(.*\))?: (.+)$", args_section, flags=re.MULTILINE))
    try:
        hints = typing.get_type_hints(function)
    except NameError as error:
        raise UserError(f"In the tool {name}, a type cannot be found: {error}.") from None
    properties, required = {}, []
    for key, parameter in inspect.signature(function).parameters.items():
        schema = _type_schema(hints.get(key))
        if schema is None or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UserError(f"In the tool {name}, {key} needs a type: str, int, float, bool, list, dict or Literal.")
        properties[key] = schema | ({"description": descriptions[key]} if key in descriptions else {})
        if parameter.default is parameter.empty:
            required.append(key)
    parameters = {"type": "object", "properties": properties, "required": required}
    declaration = {"name": name, "description": " ".join(description.split()), "parameters": parameters}
    return {"type": "function", "function": declaration}


def _type_schema(hint: Any) -> dict[str, Any] | None:
    """Return the schema of a type hint, or None if a tool cannot take that type."""
    origin = typing.get_origin(hint)
    args = [arg for arg in typing.get_args(hint) if arg is not type(None)]
    if origin in (types.UnionType, typing.Union):  # Only `X | None` is allowed, and the model is shown X.
        return _type_schema(args[0]) if len(args) == 1 else None
    if origin is Literal and (base := _type_schema(type(args[0]))):
        return base | {"enum": args}
    if origin is list and args:
        items = _type_schema(args[0])
        return {"type": "array", "items": items} if items else None
    kind = JSON_TYPES.get(origin or hint)
    return {"type": kind} if kind else None


def checked_arguments(arguments: dict[str, Any], tool: ToolSchema) -> dict[str, Any]:
    """Return the arguments in the types that the function expects, or raise a ValueError for the model to read."""
    parameters = tool["function"]["parameters"]
    properties = parameters["properties"]
    arguments = {key: value for key, value in arguments.items() if value is not None}
    if unknown := [key for key in arguments if key not in properties]:
        raise ValueError(f"it has no argument {unknown[0][:50]!r}; it takes {', '.join(properties) or 'none'}")
    if missing := [key for key in parameters["required"] if key not in arguments]:
        raise ValueError(f"the argument {missing[0]} is missing")
    return {key: _checked(key, value, properties[key]) for key, value in arguments.items()}


def _checked(key: str, value: Any, schema: dict[str, Any]) -> Any:
    """Small models often quote numbers, or leave text unquoted. Both are clear enough to accept; all else is strict."""
    kind = schema["type"]
    if kind == "string" and type(value) in (int, float):
        value = str(value)
    if kind in ("integer", "number") and isinstance(value, str) and NUMBER.fullmatch(value):
        value = json.loads(value)
    if kind == "integer" and isinstance(value, float) and value.is_integer():
        value = int(value)
    if JSON_TYPES.get(type(value)) != kind and not (kind == "number" and type(value) is int):
        raise ValueError(f"the argument {key} must be of type {kind}")
    if "enum" in schema and value not in schema["enum"]:
        raise ValueError(f"the argument {key} must be one of {', '.join(map(str, schema['enum']))}")
    return [_checked(key, item, schema["items"]) for item in value] if "items" in schema else value
