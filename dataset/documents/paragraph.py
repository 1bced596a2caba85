"""What every reader of documents gives: paragraphs, or the reason why there are none."""

from pathlib import Path
from typing import NamedTuple

from ...base.errors import UserError

# Chinese, Japanese, Thai, Lao, Burmese and Khmer put no spaces between words. This is the inside of a character class.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
CELL_SEPARATOR = " | "


class Paragraph(NamedTuple):
    text: str
    is_heading: bool = False
    pages: tuple[tuple[int, int], ...] = ()  # In a PDF: the offset in `text` at which each page begins, and its number.
    line: int | None = None  # In a text file: the number of its first line.


class UnreadableDocument(UserError):
    """One document cannot be read, though others beside it may be. `cause` is a phrase that follows its name."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} {cause}.")
        self.cause = cause
