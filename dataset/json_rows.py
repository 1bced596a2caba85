"""Read JSON Lines, a JSON array, or indented objects one after another, a value at a time and with its line."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

LARGEST_RECORD = 16_000_000  # Characters.
BLOCK = 1 << 20
DECODER = json.JSONDecoder(strict=False)  # People do leave tabs and line breaks inside strings.
SPACE = re.compile(r"\s*")


class BadJson(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def json_values(stream: TextIO) -> Iterator[tuple[int, Any]]:
    """The content decides which of the three it is, since extensions are often wrong."""
    head = stream.read(4096).lstrip()
    stream.seek(0)
    one_per_line = re.match(r"\{[^\n]*\S", head) and not re.match(r"[^\n]*[\[{,] *\n[ \t]", head)
    return _lines(stream) if one_per_line else _values(stream, in_array=head.startswith("["))


def _lines(stream: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(iter(lambda: stream.readline(LARGEST_RECORD + 1), ""), start=1):
        if len(line) > LARGEST_RECORD:
            raise _too_large(number)
        if line := line.strip().removeprefix("\ufeff"):  # Joined files keep their byte-order marks.
            try:
                yield number, DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                raise _invalid(number, error) from None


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
        raise BadJson(scanner.line, f"the JSON {problem}. Check for a missing comma or a cut-off end.")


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
                    raise _too_large(self.line) from None
                if not (may_be_cut and self._read_more()):
                    raise _invalid(self.line + self.text.count("\n", self.at, error.pos), error) from None
            except (ValueError, RecursionError) as error:
                raise _invalid(self.line, error) from None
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


def _invalid(line: int, error: Exception) -> BadJson:
    if isinstance(error, RecursionError):
        return BadJson(line, "the record is nested too deeply. Flatten or remove it.")
    detail = (
        error.msg.removesuffix(" at").removesuffix(" starting") if isinstance(error, json.JSONDecodeError) else error
    )
    return BadJson(line, f"this is not valid JSON ({detail}). Repair or remove the record; it may be cut off.")


def _too_large(line: int) -> BadJson:
    return BadJson(
        line, f"the record is longer than {LARGEST_RECORD:,} characters. Split it, or save it as plain text."
    )
