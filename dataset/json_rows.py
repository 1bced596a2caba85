"""Read JSON Lines, a JSON array, or indented objects one after another, a value at a time and with its line."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from .decoding import BLOCK
from .fields import LARGEST_RECORD, BadField, too_deep, too_large

DECODER = json.JSONDecoder(strict=False)  # People do leave tabs and line breaks inside strings.
SPACE = re.compile(r"\s*")


class BadJson(ValueError):
    """In an array or an indented file, where there is no telling where the next record begins."""

    def __init__(self, line: int, problem: BadField) -> None:
        super().__init__(f"line {line}: {problem}. {problem.remedy}")


def json_rows(stream: TextIO, head: str) -> Iterator[tuple[int, Any]]:
    """The file's `head` decides which of the three it is, since extensions are often wrong."""
    head = head.lstrip()
    in_array = head.startswith("[") and not re.match(r"[^\n]*\] *\n\s*\[", head)
    indented = re.match(r'\{ *\n|[^\n]*[\[{,] *\n[ \t"]', head)
    return _values(stream, in_array) if in_array or indented else _lines(stream)


def _lines(stream: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(iter(lambda: stream.readline(LARGEST_RECORD + 1), ""), start=1):
        if len(line) > LARGEST_RECORD:
            yield number, too_large()
            while line and not line.endswith("\n"):
                line = stream.readline(BLOCK)
        elif line := line.strip().removeprefix("\ufeff"):  # Joined files keep their byte-order marks.
            try:
                value = DECODER.decode(line.removesuffix(","))
            except (ValueError, RecursionError) as error:
                value = _invalid(error)
            yield number, value


def _values(stream: TextIO, in_array: bool) -> Iterator[tuple[int, Any]]:
    scanner = _Scanner(stream)
    if in_array:
        scanner.take("[")
    while scanner.peek() not in ("", "]"):
        yield scanner.line, scanner.value()
        if not scanner.take(",") and in_array:
            break
    if in_array != scanner.take("]") or scanner.peek():
        problem = "has something unexpected here" if scanner.peek() else "ends before its closing ]"
        raise BadJson(scanner.line, BadField("the JSON", problem, "Check for a missing comma or a cut-off end."))


class _Scanner:
    """A window on the stream, just large enough for the value being read."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.text, self.at, self.line = stream, "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = SPACE.match(self.text, self.at)
            self._advance(space.end() if space else self.at)
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if may_be_cut and len(self.text) - self.at > LARGEST_RECORD:
                    raise BadJson(self.line, too_large()) from None
                if not (may_be_cut and self._read_more()):
                    raise BadJson(self.line + self.text.count("\n", self.at, error.pos), _invalid(error)) from None
            except (ValueError, RecursionError) as error:
                raise BadJson(self.line, _invalid(error)) from None
            else:
                self._advance(end)
                return value

    def _advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end

    def _read_more(self) -> bool:
        if more := self.stream.read(BLOCK):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)


def _invalid(error: Exception) -> BadField:
    if isinstance(error, RecursionError):
        return too_deep("the record")
    detail = (
        error.msg.removesuffix(" at").removesuffix(" starting") if isinstance(error, json.JSONDecodeError) else error
    )
    return BadField("the record", f"is not valid JSON ({detail})", "Repair or remove it; it may be cut off.")
