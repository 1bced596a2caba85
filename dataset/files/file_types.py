"""Tell a file's type by its extension and its first bytes, and which of a folder's files hold its data."""

import re
import zlib
from pathlib import Path
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError
from zipfile import BadZipFile

from ...base.errors import UserError

MARKDOWN_SUFFIXES = (".md", ".markdown")
MARKUP_SUFFIXES = (*MARKDOWN_SUFFIXES, ".rst")
TEXT_SUFFIXES = (".txt", ".text", *MARKUP_SUFFIXES)
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
ARROW_SUFFIXES = (".arrow", ".feather")
ROW_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".pq", *ARROW_SUFFIXES, *WORKBOOK_SUFFIXES)
DATASET_SUFFIXES = (*TEXT_SUFFIXES, *ROW_SUFFIXES)  # What is fetched of a dataset on the Hub.
HTML_SUFFIXES = (".html", ".htm", ".xhtml")
DOCUMENT_SUFFIXES = (".pdf", ".docx", ".pptx", ".epub", ".eml", *HTML_SUFFIXES)
SUPPORTED_SUFFIXES = (*DATASET_SUFFIXES, *DOCUMENT_SUFFIXES)
CODE_SUFFIXES = tuple(
    """.c .cc .cpp .cs .css .cu .dart .ex .go .h .hpp .hs .java .jl .js .jsx .kt .lua .m .php .pl .ps1 .py .r .rb .rs
    .scala .sh .sql .swift .tex .ts .tsx .vue .zig""".split()
)
PROSE_SUFFIXES = (*TEXT_SUFFIXES, *DOCUMENT_SUFFIXES, *CODE_SUFFIXES)  # Running text of any kind, and not rows.
DOCUMENTATION = re.compile(r"(readme|licen[cs]e|copying|changelog|citation)([._-].*)?", re.IGNORECASE)
ARROW_METADATA = ("dataset_info.json", "dataset_dict.json", "state.json")

START_BYTES = 262
PDF_MAGIC = b"%PDF-"
ZIP_MAGIC = b"PK\x03\x04"
OFFICE_97_MAGIC = b"\xd0\xcf\x11\xe0"  # Office also wraps a document in this format when it has a password.
# The first bytes of each, and what to tell the user.
UNSUPPORTED_FORMATS = {
    ZIP_MAGIC: "a ZIP or office file. Unpack it, or save it as .docx, .pptx, .csv or .xlsx",
    OFFICE_97_MAGIC: "a Word, PowerPoint, Outlook or Excel file. Save it as .docx, .pptx, .eml, .csv or .xlsx",
    b"{\\rtf": "rich text. Save it as plain text (in TextEdit: Format, Make Plain Text)",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"BZh91AY": "compressed with bzip2. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Fetch it with: git lfs pull",
}
# What zipfile and the XML parsers raise for a damaged workbook, Office document or EPUB book.
DAMAGED_ARCHIVE = (BadZipFile, EOFError, OSError, RuntimeError, zlib.error)
DAMAGED_CONTENT = (ExpatError, ParseError, LookupError, ValueError, AttributeError, TypeError)


def suffix(path: Path) -> str:
    """Return a file's extension in lower case, ignoring a final .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(name: str) -> bool:
    """Return whether a name is that of a file of rows, and not of a model, a folder or an address."""
    return suffix(Path(name)) in ROW_SUFFIXES and "://" not in name and not Path(name).expanduser().is_dir()


def data_files(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """Divide what a folder holds into the files to read and the rest.

    Beside other data, a workbook or an Arrow file is more often a copy of it, or has nothing to do with it.
    The `datasets` library keeps intermediate results in cache-*.arrow. A few scripts or papers beside files of rows
    only made or describe those, so they are read only where they outnumber them.
    """
    found = [path for path in paths if path.is_file() and suffix(path) in (*SUPPORTED_SUFFIXES, *CODE_SUFFIXES)]
    documents = {path for path in found if suffix(path) in (*DOCUMENT_SUFFIXES, *CODE_SUFFIXES)}
    if len(documents) <= sum(suffix(path) in ROW_SUFFIXES for path in found):
        found = [path for path in found if path not in documents]
    found = [path for path in found if not path.match("cache-*.arrow")]
    usual = [path for path in found if suffix(path) not in (*WORKBOOK_SUFFIXES, *ARROW_SUFFIXES)]
    names = [path.name for path in usual if path not in documents]
    if any(not DOCUMENTATION.fullmatch(name) and name not in ARROW_METADATA for name in names):
        found = usual
    kept = set(found)
    return found, [path for path in paths if path not in kept]


def documentation_files(paths: list[Path]) -> set[Path]:
    """Return the files that describe the data. Among nothing but notes in Markdown, a README is one more note."""
    prose = (path for path in paths if suffix(path) in TEXT_SUFFIXES)
    named = {path for path in prose if DOCUMENTATION.fullmatch(path.name)}
    return named if any(path not in named and suffix(path) not in MARKUP_SUFFIXES for path in paths) else set()


def is_document(path: Path, start: bytes) -> bool:
    """Return whether a file that begins with these bytes is a document, whose text a reader has to extract."""
    return suffix(path) in DOCUMENT_SUFFIXES or start.startswith(PDF_MAGIC)


def refuse_unsupported(path: Path, start: bytes) -> None:
    """Raise if a file's first START_BYTES show a format that Kindling does not read."""
    for magic, description in UNSUPPORTED_FORMATS.items():
        if start.startswith(magic):
            raise UserError(f"{path} is {description}.")
    if start[257:] == b"ustar":
        raise UserError(f"{path} is a tar archive. Unpack it first.")
