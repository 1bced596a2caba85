"""From a typed Python function to the JSON schema that a model is shown, and from a model's arguments back."""

import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any, Literal

from ..device.errors import UserError
from ..model.messages import ToolSchema

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        name = function.__name__
        description, _, details = (inspect.getdoc(function) or "").partition("\nArgs:")
        if not description.strip() or inspect.iscoroutinefunction(function):
            raise UserError(
                f"The tool {name} must be a plain function with a docstring, which tells the model what it does."
            )
        notes = dict(re.findall(r"^\s+(\w+)(?: \(.*\))?: (.+)$", details, flags=re.MULTILINE))
        try:
            hints, parameters = typing.get_type_hints(function), inspect.signature(function).parameters
        except NameError as error:
            raise UserError(f"In the tool {name}, a type cannot be found: {error}.") from None
        self.properties: dict[str, dict[str, Any]] = {}
        for key, parameter in parameters.items():
            kind = _schema_of(hints.get(key))
            if kind is None or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise UserError(
                    f"In the tool {name}, {key} needs a type: str, int, float, bool, list, dict or Literal."
                )
            self.properties[key] = kind | ({"description": notes[key]} if key in notes else {})
        self.required = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
        arguments = {"type": "object", "properties": self.properties, "required": self.required}
        summary = {"name": name, "description": " ".join(description.split()), "parameters": arguments}
        self.schema: ToolSchema = {"type": "function", "function": summary}

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments with the types that the function expects, or a ValueError for the model to read."""
        arguments = {key: value for key, value in arguments.items() if value is not None}
        if unknown := [key for key in arguments if key not in self.properties]:
            raise ValueError(f"it has no argument {unknown[0][:50]!r}; it takes {', '.join(self.properties) or 'none'}")
        if missing := [key for key in self.required if key not in arguments]:
            raise ValueError(f"the argument {missing[0]} is missing")
        return {key: _convert(value, self.properties[key], key) for key, value in arguments.items()}


def _schema_of(hint: Any) -> dict[str, Any] | None:
    origin, inner = typing.get_origin(hint), [part for part in typing.get_args(hint) if part is not type(None)]
    if origin in (types.UnionType, typing.Union):
        return _schema_of(inner[0]) if len(inner) == 1 else None
    if origin is Literal:
        return (kind := _schema_of(type(inner[0]))) and kind | {"enum": inner}
    if origin is list:
        return (items := _schema_of(inner[0])) and {"type": "array", "items": items}
    return {"type": JSON_TYPES[origin or hint]} if (origin or hint) in JSON_TYPES else None


def _convert(value: Any, schema: dict[str, Any], key: str) -> Any:
    """Small models often quote numbers, or leave text unquoted. Both are clear enough to accept."""
    wanted = schema["type"]
    if wanted == "string" and type(value) in (int, float):
        value = str(value)
    elif (
        wanted in ("number", "integer")
        and isinstance(value, str)
        and re.fullmatch(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?", value)
    ):
        value = json.loads(value)
    if wanted == "integer" and isinstance(value, float) and value.is_integer():
        value = int(value)
    if JSON_TYPES.get(type(value)) != wanted and not (wanted == "number" and type(value) is int):
        raise ValueError(f"the argument {key} must be of type {wanted}")
    if value not in schema.get("enum", [value]):
        raise ValueError(f"the argument {key} must be one of {', '.join(map(str, schema['enum']))}")
    return [_convert(item, schema["items"], key) for item in value] if "items" in schema else value
