"""Find the rows in JSON that is not simply a series of them: in a wrapper, in columns, or nested as in SQuAD."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from ..layouts.fields import as_fields
from ..layouts.labels import COLUMN_NAMES
from ..layouts.row import KNOWN_NAMES
from .split_names import SPLIT_WORDS, RowInSplit

WRAPPER_KEYS = ("data", "rows", "records", "examples", "items")  # As in {"data": [...]}.

NumberedRows = Iterator[tuple[int | str, Any]]


def unwrap_rows(values: NumberedRows) -> NumberedRows:
    """Replace each value that holds several rows by those rows. Other values pass through."""
    first_two = list(islice(values, 2))
    if len(first_two) == 1 and (rows := _dataframe_rows(first_two[0][1])):
        for index, row in enumerate(rows):
            yield f"{first_two[0][0]}, row {index}", row
        return
    for line, value in chain(first_two, values):
        keys = _wrapper_keys(value)
        if not keys:
            yield from _squad_rows(line, value)
        for key in keys:
            for index, row in enumerate(value[key]):
                yield from wrapped_rows(f"{line}, {key}[{index}]", key, row)


def wrapped_rows(location: str, key: str, value: Any) -> NumberedRows:
    """Yield the rows of one item in a wrapper's list. Any key but the likes of "data" is the name of their split."""
    for place, row in _squad_rows(location, value):
        yield place, row if key in WRAPPER_KEYS else RowInSplit(row, SPLIT_WORDS.get(key.lower(), key))


def _wrapper_keys(value: Any) -> list[str]:
    """Return the keys under which a wrapper has its rows, or none if this is not a wrapper."""
    if not isinstance(value, dict):
        return []
    lists = [key for key, inner in value.items() if isinstance(inner, list)]
    keys = lists if any(key.lower() in SPLIT_WORDS for key in lists) else [key for key in lists if key in WRAPPER_KEYS]
    if not keys or sum(key in WRAPPER_KEYS for key in keys) > 1 or not KNOWN_NAMES.isdisjoint(as_fields(value, "")):
        return []
    return [key for key in keys if _is_objects(value[key])]


def _squad_rows(location: int | str, value: Any) -> NumberedRows:
    """Yield each question of a SQuAD article with its paragraph. Any other value is one row."""
    paragraphs = value.get("paragraphs") if isinstance(value, dict) else None
    if not paragraphs or not _is_objects(paragraphs) or not all(_is_objects(item.get("qas")) for item in paragraphs):
        yield location, value
        return
    for number, paragraph in enumerate(paragraphs):
        for index, question in enumerate(paragraph["qas"]):
            yield f"{location}.paragraphs[{number}].qas[{index}]", {"context": paragraph.get("context")} | question


def _dataframe_rows(value: Any) -> list[Any]:
    """Return the rows of a table that pandas wrote by column, by index or as "split". Return none for anything else."""
    if not isinstance(value, dict) or not value:
        return []
    columns = list(value.values())
    names, data = value.get("columns"), value.get("data")
    if isinstance(names, list) and isinstance(data, list):
        is_table = all(isinstance(row, list) and len(row) == len(names) for row in data)
        return [dict(zip(map(str, names), row, strict=True)) for row in data] if is_table else []
    if all(isinstance(column, dict) for column in columns):
        if all(map(str.isdigit, value)):
            return columns
        if all(column.keys() == columns[0].keys() for column in columns) and all(map(str.isdigit, columns[0])):
            return [{name: column[index] for name, column in value.items()} for index in columns[0]]
    if all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        has_known_name = not COLUMN_NAMES.isdisjoint(as_fields(value, ""))
        if (has_known_name or len(columns) > 1) and not any(map(_is_objects, columns)):
            return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return []


def _is_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
