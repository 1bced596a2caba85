"""Convert a row's values to the types that a layout expects. Every error names the field at fault."""

import ast
import json
import math
import re
import warnings
from functools import lru_cache
from typing import Any

from ...text.messages import is_valid_text

Fields = dict[str, Any]  # The keys have been through `normalize_name`.

MAX_RECORD_CHARS = 16_000_000
MAX_DEPTH = 64  # The deepest nesting of lists and objects.
TRUE_WORDS = {"1", "true", "yes", "y", "x"}
FALSE_WORDS = {"0", "false", "no", "n"}


class BadField(ValueError):
    """A malformed record. The message is the field's name followed by the problem, as in "answer is missing"."""

    def __init__(self, name: str, problem: str, remedy: str = "Repair or remove the record.") -> None:
        super().__init__(f"{name} {problem}")
        self.remedy = remedy


class WrittenNumber(float):
    """A JSON number that remembers its spelling, so that the answer 3.10 does not become 3.1."""

    def __init__(self, text: str) -> None:
        self.text = text


def too_large_error() -> BadField:
    return BadField("the record", f"is longer than the limit of {MAX_RECORD_CHARS:,} characters", "Split it.")


def too_deep_error(name: str) -> BadField:
    return BadField(name, f"is nested deeper than the limit of {MAX_DEPTH} levels", "Flatten or remove it.")


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Return a field's name in lower case with underscores, so that "Best Answer" matches best_answer."""
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").strip().lower())


def as_fields(value: Any, name: str) -> Fields:
    if not isinstance(value, dict):
        raise BadField(name, f"should be an object with named fields, not {_describe_type(value)}")
    return {normalize_name(str(key)): inner for key, inner in value.items()}


def first_present(row: Fields, *names: str) -> Any:
    """Return the first of these fields whose value is not None, or None."""
    for name in names:
        if row.get(name) is not None:
            return row[name]
    return None


def is_blank(value: Any) -> bool:
    """Return whether a value is empty. That includes NaN, which is how pandas writes an empty cell."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, name: str) -> str:
    """Return a value as a string. A number is converted as it is written, and null becomes an empty string."""
    if isinstance(value, list | dict | bytes):
        raise BadField(name, f"should be text, not {_describe_type(value)}")
    if isinstance(value, WrittenNumber):
        return value.text
    if not isinstance(value, str):
        return "" if is_blank(value) else json.dumps(value, default=str).strip('"')
    if not is_valid_text(value):
        raise BadField(name, "holds half of a surrogate pair, which is not a character")
    return value


def as_word(value: Any) -> str:
    """Return a flag or a rating in one spelling, so that 1.00 is 1 and "Thumbs down" is thumbs_down."""
    text = "" if is_blank(value) else str(value)[:40].strip().lower()
    try:
        return f"{float(text):g}"
    except ValueError:
        return re.sub(r"[\s-]+", "_", text)


def as_answer(value: Any, name: str) -> str:
    """Return an answer as text. An object or a list becomes compact JSON with sorted keys, so equal ones read alike."""
    spans = value if isinstance(value, list) else [value]
    if spans and isinstance(spans[0], dict) and spans[0].keys() >= {"text", "answer_start"}:
        value = spans[0]["text"]  # SQuAD lists the spans that several people marked.
        return as_text(next(iter(value), "") if isinstance(value, list) else value, name)
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True, default=str)
    return as_text(value, name)


def as_list(value: Any, name: str) -> list[Any]:
    value = [] if is_blank(value) else parse_if_string(value, name)
    if not isinstance(value, list):
        raise BadField(name, f"should be a list, not {_describe_type(value)}")
    return value


def as_texts(value: Any, name: str) -> list[str]:
    return [as_text(item, name) for item in as_list(value, name)]


def parse_if_string(value: Any, name: str) -> Any:
    """Parse a list or an object that is stored as a string: as JSON, or as the Python literal that pandas writes."""
    if not isinstance(value, str):
        return value
    try:
        try:
            return check_depth(json.loads(value, strict=False), name)
        except json.JSONDecodeError:
            with warnings.catch_warnings(action="ignore"):  # Python warns of invalid escape sequences.
                return check_depth(json.loads(json.dumps(ast.literal_eval(value.strip()))), name)
    except (RecursionError, MemoryError):
        raise too_deep_error(name) from None
    except BadField:
        raise
    except (ValueError, SyntaxError, TypeError):
        raise BadField(name, "is text that is not valid JSON") from None


def check_depth(value: Any, name: str) -> Any:
    """Return the value unchanged, or raise if it is nested too deeply."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, list | dict)]
        if not nested:
            return value
        level = [item for items in nested for item in items]
    raise too_deep_error(name)


def _describe_type(value: Any) -> str:
    kinds = {list: "a list", dict: "an object", str: "text", bytes: "bytes", type(None): "null"}
    return kinds.get(type(value), "a number")
