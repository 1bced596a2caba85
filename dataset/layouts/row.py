"""Find the field that holds each part of a record, such as the prompt: by its usual names, or as --columns says."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from string import ascii_uppercase
from typing import Any

from ...base.errors import UserError
from .fields import BadField, Fields, as_fields, as_text, as_word, is_blank, normalize_name, parse_if_string

# For each part, groups of names. A later group counts only in a row that has no name from an earlier one.
FIELD_NAMES = {
    "text": ["text"],
    "messages": ["messages conversations conversation"],
    "system": ["system system_prompt"],
    "history": ["history"],
    "tools": ["tools functions"],
    "prompt": ["prompt instruction question query problem", "input inputs q human questions", "message", "user"],
    "context": ["input context body"],
    "response": [
        "response output completion reply answer best_answer target solution",
        "outputs a assistant bot answers",
    ],
    "reasoning": ["reasoning_content", "reasoning", "thinking", "chain_of_thought", "cot", "complex_cot", "thought"],
    "answer": ["gt ground_truth final_answer answer target", "answers solution"],
    "chosen": ["chosen chosen_response response_chosen"],
    "rejected": ["rejected rejected_response response_rejected"],
    "steps": ["steps completions student_incorrect_solution"],
    "choices": ["choices options endings"],
    "gold": ["gold answerkey answer_key label", "answer", "correct correct_answer correct_option answer_index key"],
    "labels": ["labels step_labels"],
    "first_wrong": ["first_wrong first_error mistake_index incorrect_index", "label"],
}
NAME_GROUPS = {part: [group.split() for group in groups] for part, groups in FIELD_NAMES.items()}
KNOWN_NAMES = {name for groups in NAME_GROUPS.values() for group in groups for name in group}
PART_SYNONYMS = {"question": "prompt", "completion": "response", "output": "response", "label": "response"}
# Three words in a row, or a sentence in a script without spaces. Ids, dates and most names are neither.
RUNNING_TEXT = re.compile(r"[^\W\d_]\S{0,40} +[^\W\d_]\S{0,40} +[^\W\d_]|[\u0e00-\u0e7f\u3040-\u9fff]{8}")
OPTION_COLUMN = re.compile(r"(|option_?|choice_?|answer_|op)([a-z]|\d\d?)")  # As in A, option_b or choice3.
MAX_OPTIONS = len(ascii_uppercase)

Columns = dict[str, str]  # Maps a part to the dotted paths of its fields, joined by +.


class SkipRecord(Exception):
    """A valid record with nothing to learn from. The message completes "skipped for having", as in "no reply"."""


class WrongLayout(BadField):
    """A row whose layout is unknown or ambiguous, which is probably true of the whole file."""


class DoubtfulGuess(WrongLayout):
    """A row that casts doubt on how the other rows were read. So --skip_bad_rows does not skip it."""


def parse_columns(text: str | None) -> Columns:
    """Parse the value of --columns, such as prompt=title+body,response=answers.0.text."""
    columns = {}
    # A field's own name may contain a comma, so only one before the next PART= separates entries.
    for entry in filter(str.strip, re.split(r",(?=\s*(?:\w+\s*=|$))", text or "")):
        part, _, paths = (side.strip() for side in entry.partition("="))
        part = PART_SYNONYMS.get(part.lower(), part.lower())
        if part not in FIELD_NAMES or not paths or part in columns:
            raise UserError(
                f"--columns cannot use {entry!r}. Give PART=FIELD, once for each of: {', '.join(FIELD_NAMES)}."
            )
        columns[part] = paths
    if "text" in columns and "response" in columns and "prompt" not in columns:  # As in text=Body,label=Tag.
        columns["prompt"] = columns.pop("text")
    return columns


def top_level_names(columns: Columns) -> set[str]:
    """Return every top-level field name that --columns could refer to."""
    paths = (path for paths in columns.values() for path in (paths, *paths.split("+")))
    return {normalize_name(name) for path in paths for name in (path, path.partition(".")[0])}


def select(fields: Fields, paths: str) -> Any:
    """Return the value at a dotted path, or the joined texts at several paths. Raise KeyError if one is missing."""
    if normalize_name(paths) in fields:  # A field's own name may contain a dot or a plus.
        return fields[normalize_name(paths)]
    if "+" in paths:
        texts = [as_text(select(fields, path), path) for path in paths.split("+")]
        return "\n\n".join(text for text in texts if text.strip())
    value: Any = fields
    with suppress(KeyError, IndexError, ValueError):
        for key in paths.split("."):
            value = parse_if_string(value, paths)
            value = value[int(key)] if isinstance(value, list) else as_fields(value, paths)[normalize_name(key)]
        return value
    raise KeyError(paths)


class Preview:
    """The first rows of a file. They show what a column holds, where one row cannot: 0 may be a flag or an id."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self.columns: dict[str, list[Any]] = {}
        for row in rows:
            for name, value in as_fields(row, "").items() if isinstance(row, dict) else ():
                self.columns.setdefault(name, []).append(value)
        self._words: dict[str, set[str]] = {}

    def words(self, name: str) -> set[str]:
        """Return a column's distinct values, each as `as_word` spells it."""
        if name not in self._words:
            self._words[name] = set(map(as_word, self.columns.get(name, ())))
        return self._words[name]


class Row:
    """One row of a file, whose values are looked up by the part that they hold."""

    def __init__(self, original: Any, columns: Columns, preview: Preview) -> None:
        self.fields = as_fields(original, "the record")
        self.columns = columns
        self.preview = preview
        self.original = original
        self.used: dict[str, None] = {}  # An ordered set of the fields that were read.
        self.assigned: dict[str, list[str]] = {}  # The fields that a layout chose for a part, in place of the usual.
        self.label_was_padded = False
        self._read_as: dict[str, str] = {}  # The field that each part was read from.
        self.option_columns = _option_columns(tuple(self.fields))
        self.mapped_names = top_level_names(columns) if columns else set()
        try:
            self._mapped_values = {paths: select(self.fields, paths) for paths in columns.values()}
        except KeyError as missing:
            problem = f"is named by --columns, but the fields are {self.field_list}"
            raise BadField(missing.args[0], problem, "Check its spelling.") from None

    @property
    def field_list(self) -> str:
        """The field names as the file spells them, for messages."""
        return ", ".join(name[:40] for name in list(self.original)[:30]) or "(none)"

    @property
    def prompt_text(self) -> str:
        """The prompt's field as the file has it, if it has been read and is a string."""
        name = self._read_as.get("prompt", "")
        value = self._mapped_values.get(name, self.fields.get(name))
        return value if isinstance(value, str) else ""

    def names(self, part: str) -> list[str]:
        """Return the names of the fields that could hold this part."""
        if part in self.assigned:
            return self.assigned[part]
        synonym = {"answer": "response", "response": "answer"}.get(part, part)
        if given := self.columns.get(part) or self.columns.get(synonym):
            return [given]
        if "prompt" in self.columns and part in ("messages", "context"):
            return []
        if "response" in self.columns and part == "reasoning":
            return []
        return self.first_group(NAME_GROUPS[part])

    def first_group(self, groups: Iterable[list[str]]) -> list[str]:
        """Return the names that the row has from the first group that it has any of."""
        for group in groups:
            if found := [name for name in group if name in self.fields and name not in self.mapped_names]:
                return found
        return []

    def has(self, *parts: str) -> bool:
        return all(map(self.names, parts))

    def refuse_unused_text(self) -> None:
        """Raise if an unused field holds text, unless --columns has settled what to read or `synthesize` wrote it."""
        if self.columns:
            return
        for name, value in self.fields.items():
            if name not in (*self.used, "rewords") and isinstance(value, str) and RUNNING_TEXT.search(value):
                prompt = self._read_as["prompt"]
                response = self._read_as.get("response") or self._read_as.get("answer")
                read, flag = f"{prompt} as the prompt", f"--columns prompt={prompt}"
                if response:  # There is none if the labels are in several columns.
                    read, flag = f"{read} and {response} as the reply", f"{flag},response={response}"
                remedy = f"Say which is which, as in {flag} (A+B joins two fields). The fields are {self.field_list}."
                raise DoubtfulGuess("the layout", f"is ambiguous: with {read}, {name} is left unused", remedy)

    def get(self, part: str) -> tuple[Any, str]:
        """Return a part's value, or None, and the name of its field. Raise if two candidate fields disagree."""
        values = {
            name: self._mapped_values.get(name, self.fields.get(name))
            for name in self.names(part)
            if name not in self.used
        }
        if part == "response" and values.keys() == {"solution", "answer"}:  # The answer is only the final result.
            del values["answer"]
        filled = [name for name in values if not is_blank(values[name])] or list(values)
        if not filled:
            return None, part
        if any(values[name] != values[filled[0]] for name in filled[1:]):
            raise WrongLayout(
                "the layout",
                f"is ambiguous: {' and '.join(filled)} could each be the {part}, of the fields {self.field_list}",
                f"Choose one, as in --columns {part}={filled[0]}",
            )
        if filled[0] not in self._mapped_values:
            self.used[filled[0]] = None
        self._read_as[part] = filled[0]
        return values[filled[0]], filled[0]


@lru_cache(maxsize=64)
def _option_columns(names: tuple[str, ...]) -> dict[str, str]:
    """Return the fields that hold one option each, by the option's letter or number, if there are several."""
    series: dict[str, dict[str, str]] = {}
    for name in names:
        if match := OPTION_COLUMN.fullmatch(name):
            series.setdefault(match[1], {})[match[2].upper()] = name
    for prefix, columns in series.items():
        numberings = [ascii_uppercase, *(map(str, range(first, MAX_OPTIONS)) for first in (0, 1) if prefix)]
        for numbering in numberings:
            if len(labels := list(takewhile(columns.__contains__, numbering))) > 1:
                return {label: columns[label] for label in labels}
    return {}
