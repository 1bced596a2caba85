"""Stream the values of JSON Lines, a JSON array, or a series of indented objects, each with its line number."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from ..layouts.fields import MAX_RECORD_CHARS, BadField, WrittenNumber, too_deep_error, too_large_error
from .charsets import BLOCK_SIZE, bounded_lines
from .json_shapes import WRAPPER_KEYS, NumberedRows, wrapped_rows
from .split_names import SPLIT_WORDS

# It is not strict, because people do leave tabs and line breaks inside strings.
DECODER = json.JSONDecoder(strict=False, parse_float=WrittenNumber)
SPACE = re.compile(r"\s*")
ROW_KEYS = (*WRAPPER_KEYS, *SPLIT_WORDS)
WRAPPED_ROWS = re.compile(rf'"({"|".join(ROW_KEYS)})"\s*:\s*\[\s*\{{')


class BadJson(ValueError):
    """Broken JSON in an array or an indented file. It cannot be skipped, since the next record's start is unknown."""

    def __init__(self, line: int, problem: BadField) -> None:
        super().__init__(f"line {line}: {problem}. {problem.remedy}")


class TooLarge(BadJson):
    """A single JSON value that is longer than any record may be."""


def json_rows(stream: TextIO, head: str) -> NumberedRows:
    """Return the file's rows. `head`, the start of the file, decides its form, since extensions are often wrong."""
    head = head.lstrip()
    if head.startswith("{") and WRAPPED_ROWS.search(head) and _begins_with_large_value(stream):
        return _large_wrapper_rows(stream)
    in_array = head.startswith("[") and not re.match(r"[^\n]*\] *\n\s*\[", head)
    indented = re.match(r'\{ *\n|[^\n]*[\[{,] *\n[ \t"]', head)
    return _json_values(stream, in_array) if in_array or indented else _json_lines(stream)


def _begins_with_large_value(stream: TextIO) -> bool:
    scanner = _Scanner(stream)
    try:
        scanner.value()
    except BadJson as error:  # Any other fault is reported, or skipped, when the rows are read.
        return isinstance(error, TooLarge)
    finally:
        stream.seek(0)
    return scanner.position > MAX_RECORD_CHARS


def _large_wrapper_rows(stream: TextIO) -> NumberedRows:
    """Yield the rows of a wrapper such as {"data": [...]} one by one, so that it may be of any size."""
    scanner = _Scanner(stream)
    scanner.take("{")
    while scanner.peek() == '"':
        key = scanner.value()
        scanner.expect(":")
        if key in ROW_KEYS and scanner.take("["):
            for index, (line, value) in enumerate(scanner.items()):
                yield from wrapped_rows(f"{line}, {key}[{index}]", key, value)
            scanner.expect("]")
        else:
            scanner.value()
        if not scanner.take(","):
            break
    scanner.expect("}")
    scanner.expect("")


def _json_lines(stream: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(bounded_lines(stream, MAX_RECORD_CHARS), start=1):
        if len(line) > MAX_RECORD_CHARS:
            yield number, too_large_error()
        elif line := line.strip().removeprefix("\ufeff"):  # Concatenated files keep their byte order marks.
            try:
                value = DECODER.decode(line.removesuffix(","))
            except (ValueError, RecursionError) as error:
                value = _invalid_json_error(error)
            yield number, value


def _json_values(stream: TextIO, in_array: bool) -> Iterator[tuple[int, Any]]:
    scanner = _Scanner(stream)
    if in_array:
        scanner.take("[")
    yield from scanner.items(need_commas=in_array)
    if in_array:
        scanner.expect("]")
    scanner.expect("")


class _Scanner:
    """Parses JSON values from a stream, buffering only as much as the current value needs."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.buffer = ""
        self.position = 0  # An index into the buffer.
        self.line = 1

    def peek(self) -> str:
        """Return the next character that is not white space, or "" at the end."""
        while True:
            space = SPACE.match(self.buffer, self.position)
            self._advance(space.end() if space else self.position)
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def take(self, character: str) -> bool:
        """Consume the next character if it is this one, and return whether it was."""
        found = self.peek() == character
        if found:
            self.position += 1
        return found

    def expect(self, character: str) -> None:
        """Consume the next character, which has to be this one. The empty string stands for the end."""
        if not self.take(character):
            problem = "has something unexpected here" if self.peek() else f"ends before its closing {character}"
            raise BadJson(self.line, BadField("the JSON", problem, "Check for a missing comma or a cut-off end."))

    def items(self, need_commas: bool = True) -> Iterator[tuple[int, Any]]:
        """Yield each value with its line, up to a closing bracket or the end."""
        while self.peek() not in ("", "]"):
            yield self.line, self.value()
            if not self.take(",") and need_commas:
                break

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                may_be_incomplete = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if may_be_incomplete and len(self.buffer) - self.position > MAX_RECORD_CHARS:
                    raise TooLarge(self.line, too_large_error()) from None
                if not (may_be_incomplete and self._read_more()):
                    self._advance(error.pos)
                    raise BadJson(self.line, _invalid_json_error(error)) from None
            except (ValueError, RecursionError) as error:
                raise BadJson(self.line, _invalid_json_error(error)) from None
            else:
                self._advance(end)
                return value

    def _advance(self, end: int) -> None:
        self.line += self.buffer.count("\n", self.position, end)
        self.position = end

    def _read_more(self) -> bool:
        if more := self.stream.read(BLOCK_SIZE):
            self.buffer = self.buffer[self.position :] + more
            self.position = 0
        return bool(more)


def _invalid_json_error(error: Exception) -> BadField:
    if isinstance(error, RecursionError):
        return too_deep_error("the record")
    detail = str(error)
    if isinstance(error, json.JSONDecodeError):
        detail = error.msg.removesuffix(" at").removesuffix(" starting")
    return BadField("the record", f"is not valid JSON ({detail})", "Repair or remove it; it may be cut off.")
