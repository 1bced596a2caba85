"""Take values out of a row, whatever their letter case, and say which field is at fault when one will not do."""

import json
import re
from typing import Any

Fields = dict[str, Any]  # With lower-case keys.


class BadField(ValueError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}")


def as_fields(value: Any, name: str) -> Fields:
    if not isinstance(value, dict):
        raise BadField(name, f"should be an object with named fields, not {_kind(value)}")
    return {str(key).strip().lower(): inner for key, inner in value.items()}


def first_of(row: Fields, *names: str) -> Any:
    return next((row[name] for name in names if row.get(name) is not None), None)


def as_text(value: Any, name: str) -> str:
    """A number is read as it is written, and null as nothing."""
    if isinstance(value, list | dict):
        raise BadField(name, f"should be text, not {_kind(value)}")
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, default=str).strip('"')
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise BadField(name, "holds half of a surrogate pair, which is not a character")
    return text


def decoded(value: Any, name: str) -> Any:
    """Lists and objects are often stored as strings of JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadField(name, "is text that is not valid JSON") from None


def _kind(value: Any) -> str:
    return {list: "a list", dict: "an object", str: "text", type(None): "null"}.get(type(value), "a number")
