"""Derive a tool's JSON schema from its Python signature, and validate a model's arguments, with pydantic."""

import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
)

from ..base.errors import UserError
from ..text.messages import ToolSchema


def _number_to_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _text_to_number(value: Any) -> Any:
    is_number = isinstance(value, str) and re.fullmatch(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?", value)
    return json.loads(value) if is_number else value


def _to_integer(value: Any) -> Any:
    value = _text_to_number(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


# Small models often quote numbers, or leave text unquoted. Both are clear enough to accept; all else is strict.
ARGUMENT_TYPES: dict[Any, Any] = {
    str: Annotated[StrictStr, BeforeValidator(_number_to_text)],
    int: Annotated[StrictInt, BeforeValidator(_to_integer)],
    float: Annotated[StrictInt | StrictFloat, BeforeValidator(_text_to_number), WithJsonSchema({"type": "number"})],
    bool: StrictBool,
    list: Annotated[list[Any], WithJsonSchema({"type": "array"})],
    dict: Annotated[dict[str, Any], WithJsonSchema({"type": "object"})],
}


class ToolSignature:
    """A function's schema, which is shown to the model, and the validators of its arguments."""

    def __init__(self, function: Callable[..., Any]) -> None:
        name = function.__name__
        description, _, args_section = (inspect.getdoc(function) or "").partition("\nArgs:")
        if not description.strip() or inspect.iscoroutinefunction(function):
            raise UserError(
                f"The tool {name} must be a plain function with a docstring, which tells the model what it does."
            )
        descriptions = dict(re.findall(r"^\s+(\w+)(?: \(.*\))?: (.+)$", args_section, flags=re.MULTILINE))
        try:
            hints = typing.get_type_hints(function)
        except NameError as error:
            raise UserError(f"In the tool {name}, a type cannot be found: {error}.") from None
        parameters = inspect.signature(function).parameters
        self._validators: dict[str, TypeAdapter[Any]] = {}
        for key, parameter in parameters.items():
            kind = _argument_type(hints.get(key))
            if kind is None or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise UserError(
                    f"In the tool {name}, {key} needs a type: str, int, float, bool, list, dict or Literal."
                )
            described: Any = Annotated[kind, Field(description=descriptions.get(key))]
            self._validators[key] = TypeAdapter(described)
        self._properties = {key: _in_prompt_order(adapter.json_schema()) for key, adapter in self._validators.items()}
        self._required = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
        self.schema: ToolSchema = {
            "type": "function",
            "function": {
                "name": name,
                "description": " ".join(description.split()),
                "parameters": {"type": "object", "properties": self._properties, "required": self._required},
            },
        }

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments in the types that the function expects, or raise a ValueError for the model to read."""
        arguments = {key: value for key, value in arguments.items() if value is not None}
        if unknown := [key for key in arguments if key not in self._properties]:
            known = ", ".join(self._properties) or "none"
            raise ValueError(f"it has no argument {unknown[0][:50]!r}; it takes {known}")
        if missing := [key for key in self._required if key not in arguments]:
            raise ValueError(f"the argument {missing[0]} is missing")
        validated = {}
        for key, value in arguments.items():
            try:
                validated[key] = self._validators[key].validate_python(value)
            except ValidationError as error:
                raise ValueError(f"the argument {key} must be {_expected(self._properties[key], error)}") from None
        return validated


def _argument_type(hint: Any) -> Any:
    """Return the pydantic type for a parameter's type hint, or None if a tool cannot take it."""
    origin = typing.get_origin(hint)
    args = [arg for arg in typing.get_args(hint) if arg is not type(None)]
    if origin in (types.UnionType, typing.Union):  # Only `X | None` is allowed, and the model is shown X.
        return _argument_type(args[0]) if len(args) == 1 else None
    if origin is Literal and (base := _argument_type(type(args[0]))):
        is_listed = AfterValidator(TypeAdapter(hint).validate_python)
        return Annotated[base, is_listed, Field(json_schema_extra={"enum": args})]
    if origin is list and args:
        item = _argument_type(args[0])
        return types.GenericAlias(list, item) if item else None
    return ARGUMENT_TYPES.get(origin or hint)


def _in_prompt_order(schema: dict[str, Any]) -> dict[str, Any]:
    """Put the keys in the order that models were trained with. pydantic sorts them alphabetically."""
    ordered: dict[str, Any] = {key: schema[key] for key in ("type", "enum", "items", "description") if key in schema}
    if "items" in ordered:
        ordered["items"] = _in_prompt_order(ordered["items"])
    return ordered


def _expected(schema: dict[str, Any], error: ValidationError) -> str:
    """Say what a rejected value should have been. pydantic's own wording would change a prompt between versions."""
    first = error.errors()[0]
    for step in first["loc"]:
        if isinstance(step, int):  # The fault is in an item of a list.
            schema = schema["items"]
    if first["type"] == "literal_error":
        return f"one of {', '.join(map(str, schema['enum']))}"
    return f"of type {schema['type']}"
