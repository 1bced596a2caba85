"""The file extensions that Kindling looks for in a folder."""

from pathlib import Path

MARKUP_SUFFIXES = (".md", ".markdown", ".rst")
TEXT_SUFFIXES = (".txt", ".text", *MARKUP_SUFFIXES)
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
ARROW_SUFFIXES = (".arrow", ".feather")
ROW_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".pq", *ARROW_SUFFIXES, *WORKBOOK_SUFFIXES)
DATASET_SUFFIXES = (*TEXT_SUFFIXES, *ROW_SUFFIXES)  # What is fetched of a dataset on the Hub.
HTML_SUFFIXES = (".html", ".htm", ".xhtml")
DOCUMENT_SUFFIXES = (".pdf", ".docx", ".epub", *HTML_SUFFIXES)
SUPPORTED_SUFFIXES = (*DATASET_SUFFIXES, *DOCUMENT_SUFFIXES)
CODE_SUFFIXES = tuple(
    """.c .cc .cpp .cs .css .cu .dart .ex .go .h .hpp .hs .java .jl .js .jsx .kt .lua .m .php .pl .ps1 .py .r .rb .rs
    .scala .sh .sql .swift .tex .ts .tsx .vue .zig""".split()
)
PROSE_SUFFIXES = (*TEXT_SUFFIXES, *DOCUMENT_SUFFIXES, *CODE_SUFFIXES)  # Running text of any kind, and not rows.


def suffix(path: Path) -> str:
    """Return a file's extension in lower case, ignoring a final .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
