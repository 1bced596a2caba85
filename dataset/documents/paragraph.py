"""What every reader of documents gives: paragraphs, or the reason why there are none."""

from pathlib import Path
from typing import NamedTuple

from ...base.errors import UserError

# Chinese, Japanese, Thai, Lao, Burmese and Khmer put no spaces between words. This is the inside of a character class.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
CELL_SEPARATOR = " | "
MAX_UNPACKED_BYTES = 50_000_000
TOO_LARGE = f"unpacks to more than the limit of {MAX_UNPACKED_BYTES // 10**6} MB. Split it, or save it as plain text"


class Paragraph(NamedTuple):
    text: str
    is_heading: bool = False
    pages: tuple[tuple[int, int], ...] = ()  # The offset in `text` at which each page or slide begins, and its number.
    line: int | None = None  # In a text file: the number of its first line.
    table_header: str = ""  # In a table's row: the rows above it that name its columns.


class UnreadableDocument(UserError):
    """One document cannot be read, though others beside it may be. `cause` is a phrase that follows its name."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} {cause}.")
        self.cause = cause


class Reading:
    """Keeps the notices of what is not read in a document, and the bytes that it may still unpack to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.notices: list[str] = []
        self.note = self.notices.append
        self.bytes_left = MAX_UNPACKED_BYTES

    def check(self, size: int) -> None:
        if size > self.bytes_left:
            raise UnreadableDocument(self.path, TOO_LARGE)

    def spend(self, size: int) -> None:
        self.check(size)
        self.bytes_left -= size
