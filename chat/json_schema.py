"""Check a user's JSON Schema, and write it as a rule of llguidance's grammars. A refusal names the faulty place."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..base.errors import UserError
from ..dataset.files.charsets import read_text
from ..dataset.layouts.fields import MAX_DEPTH, BadField, check_depth

Schema = Mapping[str, Any]

MAX_SCHEMA_BYTES = 100_000
# Between two tokens of JSON there may be one space, or one indented line break. Given more, small models never stop.
WHITESPACE = r"( |\n[ \t]{0,24})"

# The keywords that hold other schemas: one or a list of them, or several by name.
NESTING = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")
NESTING_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
EXACT_KEYWORDS = {"enum", "const", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


def read_schema(path: str | Path) -> Schema:
    """Return the checked schema in a file."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise UserError(f"There is no file {str(path)[:200]}. Give the path of a file that holds a JSON Schema.")
    if file.stat().st_size > 10 * MAX_SCHEMA_BYTES:  # Indentation does not count toward the limit.
        raise _too_large(str(file))
    try:
        schema: Schema = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON: {error}") from None
    schema_rule(schema, f"{file}: schema")
    return schema


def schema_rule(schema: Schema, place: str) -> str:
    """Return the grammar's expression for JSON that follows the schema. `place` is the schema's name in messages."""
    if not isinstance(schema, Mapping):
        raise UserError(f'{place} must be a JSON Schema, which is an object such as {{"type": "object"}}.')
    check_size(schema, place)
    if "x-guidance" in schema:  # Its options could turn checks off.
        raise UserError(f"{place}.x-guidance is not supported. Leave it out.")
    for inner_place, inner in _subschemas(schema, place):
        if not str(inner.get("$ref", "#")).startswith("#"):
            raise UserError(f"{inner_place}.$ref points outside the schema, and nothing is fetched. Put it in $defs.")
        for keyword in EXACT_KEYWORDS & inner.keys():
            json.loads(json.dumps(inner[keyword]), parse_int=partial(_check_integer, f"{inner_place}.{keyword}"))
    if error := _compile_error(schema):
        raise UserError(f"{_locate(schema, place, error)} is invalid or not supported: {error[:300]}")
    return json_rule(schema)


def json_rule(schema: Schema) -> str:
    """Return the grammar's expression for a schema that has been checked."""
    return "%json " + json.dumps({**schema, "x-guidance": {"whitespace_pattern": WHITESPACE}})


def literal(text: str) -> str:
    """Return the grammar's expression for exactly this text."""
    return json.dumps(text, ensure_ascii=False)


def check_size(value: Any, place: str) -> None:
    """Raise `UserError` unless the value is JSON within the limits on a schema's depth and size."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
        check_depth(value, place)
    except (BadField, RecursionError):
        raise UserError(f"{place} is nested more than {MAX_DEPTH} levels deep. Flatten it with $defs.") from None
    except (TypeError, ValueError) as error:
        raise UserError(f"{place} is not JSON: {error}") from None
    if len(text) > MAX_SCHEMA_BYTES:
        raise _too_large(place)


def _check_integer(place: str, digits: str) -> None:
    """llguidance holds numbers as doubles. The limit of a 64-bit type is let pass, as it stands for no limit."""
    is_type_limit = place.lower().endswith("maximum") and int(digits) in (2**63 - 1, 2**64 - 1)
    if abs(int(digits)) > 2**53 and not is_type_limit:
        raise UserError(f"{place} has {digits[:40]}, and an integer beyond 2^53 would be rounded. Make it a string.")


def _too_large(place: str) -> UserError:
    return UserError(f"{place} is larger than the limit of {MAX_SCHEMA_BYTES:,} bytes. Give a smaller schema.")


def _compile_error(schema: Schema) -> str:
    """Return llguidance's reason for refusing a schema, on one line, or "" if it has none."""
    from llguidance import LLMatcher

    error = LLMatcher.validate_grammar(f"start: {json_rule(schema)}")
    reason = error.partition("\n   1 | ")[0].rpartition("failed to compile JSON schema: ")[2]
    if reason.startswith("oneOf constraints"):  # Its advice names an option that is not offered here.
        return "oneOf needs alternatives that plainly exclude each other. Use anyOf."
    return " ".join(reason.split())


def _locate(schema: Schema, place: str, error: str) -> str:
    """Return the place of the subschema that causes `error`, since llguidance does not say which one does."""
    unsatisfiable = "Unsatisfiable"
    for inner_place, inner in reversed(list(_subschemas(schema, place))):  # Each comes before those that hold it.
        if "$ref" in inner and f"'{str(inner['$ref']).removeprefix('#')}'" in error:
            return f"{inner_place}.$ref"
        alone = _compile_error(_without_subschemas(inner))
        if alone == error or (alone.startswith(unsatisfiable) and error.startswith(unsatisfiable)):
            return inner_place
    return place


def _subschemas(schema: Schema, place: str) -> Iterator[tuple[str, Schema]]:
    """Yield the schema and every schema inside it, each with its place."""
    yield place, schema
    for keyword, value in schema.items():
        children = {}
        if keyword in NESTING_BY_NAME and isinstance(value, dict):
            children = {f".{str(name)[:50]}": child for name, child in value.items()}
        elif keyword in NESTING:
            children = {f"[{at}]": child for at, child in enumerate(value)} if isinstance(value, list) else {"": value}
        for step, child in children.items():
            if isinstance(child, dict):
                yield from _subschemas(child, f"{place}.{keyword}{step}")


def _without_subschemas(schema: Schema) -> Schema:
    """Return a schema's own keywords. It refers to nothing, and the schemas inside it allow everything."""

    def emptied(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(emptied, value))
        return {} if isinstance(value, dict) else value

    own = {keyword: value for keyword, value in schema.items() if keyword != "$ref"}
    for keyword, value in own.items():
        if keyword in NESTING_BY_NAME and isinstance(value, dict):
            own[keyword] = {name: emptied(child) for name, child in value.items()}
        elif keyword in NESTING:
            own[keyword] = emptied(value)
    return own
