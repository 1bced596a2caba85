"""Take values out of a row, however their names are spelt, and say which field is at fault when one will not do."""

import ast
import json
import math
import re
import warnings
from functools import lru_cache
from typing import Any

from ..model.messages import is_valid_text

Fields = dict[str, Any]  # With keys as `plain_name` spells them.

LARGEST_RECORD = 16_000_000  # Characters.
DEEPEST = 64  # Lists and objects inside one another.


class BadField(ValueError):
    def __init__(self, name: str, problem: str, remedy: str = "Repair or remove the record.") -> None:
        super().__init__(f"{name} {problem}")
        self.remedy = remedy


def too_large() -> BadField:
    return BadField("the record", f"is longer than the limit of {LARGEST_RECORD:,} characters", "Split it.")


def too_deep(name: str) -> BadField:
    return BadField(name, f"is nested deeper than the limit of {DEEPEST} levels", "Flatten or remove it.")


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").strip().lower())


def as_fields(value: Any, name: str) -> Fields:
    if not isinstance(value, dict):
        raise BadField(name, f"should be an object with named fields, not {_kind(value)}")
    return {plain_name(str(key)): inner for key, inner in value.items()}


def first_of(row: Fields, *names: str) -> Any:
    for name in names:
        if row.get(name) is not None:
            return row[name]
    return None


def is_blank(value: Any) -> bool:
    """NaN is how pandas writes an empty cell."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, name: str) -> str:
    """A number is read as it is written, and null as nothing."""
    if isinstance(value, list | dict | bytes):
        raise BadField(name, f"should be text, not {_kind(value)}")
    if not isinstance(value, str):
        return "" if is_blank(value) else json.dumps(value, default=str).strip('"')
    if not is_valid_text(value):
        raise BadField(name, "holds half of a surrogate pair, which is not a character")
    return value


def as_list(value: Any, name: str) -> list[Any]:
    value = [] if is_blank(value) else decoded(value, name)
    if not isinstance(value, list):
        raise BadField(name, f"should be a list, not {_kind(value)}")
    return value


def decoded(value: Any, name: str) -> Any:
    """Lists and objects are often stored as strings: of JSON, or by pandas in Python's own spelling."""
    if not isinstance(value, str):
        return value
    try:
        try:
            return check_depth(json.loads(value, strict=False), name)
        except json.JSONDecodeError:
            with warnings.catch_warnings(action="ignore"):  # About a backslash that escapes nothing.
                return check_depth(json.loads(json.dumps(ast.literal_eval(value.strip()))), name)
    except (RecursionError, MemoryError):
        raise too_deep(name) from None
    except BadField:
        raise
    except (ValueError, SyntaxError, TypeError):
        raise BadField(name, "is text that is not valid JSON") from None


def check_depth(value: Any, name: str) -> Any:
    level = [value]
    for _ in range(DEEPEST + 1):
        holders = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, list | dict)]
        if not holders:
            return value
        level = [item for holder in holders for item in holder]
    raise too_deep(name)


def _kind(value: Any) -> str:
    kinds = {list: "a list", dict: "an object", str: "text", bytes: "bytes", type(None): "null"}
    return kinds.get(type(value), "a number")
