"""The full-text index of some documents: one SQLite file in the cache, which follows the files as they change."""

import hashlib
import json
import logging
import os
import sqlite3
import time
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import RLock

from filelock import FileLock

from ....base.errors import UserError
from ....base.wording import plural
from ...files.file_types import PROSE_SUFFIXES, suffix
from ...files.paths import MIN_FILE_AGE, format_paths, local_files
from .passages import Passage, read_passages
from .terms import TOKENIZER, indexed_text, query_terms

log = logging.getLogger(__name__)

VERSION = 2  # Raise it whenever the same files would give other passages or terms.
MAX_MATCHES = 15_000  # Ranking takes time for each match, so the commonest words of a question are left out past this.
SECONDS_BETWEEN_SCANS = 2
SECONDS_BETWEEN_COMMITS = 10
SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS files (name TEXT PRIMARY KEY, stamp TEXT, warnings TEXT);
    CREATE TABLE IF NOT EXISTS passages (
        id INTEGER PRIMARY KEY, file TEXT, heading TEXT, text TEXT, page INT, last_page INT, line INT, row INT
    );
    CREATE INDEX IF NOT EXISTS passages_by_file ON passages (file);
    CREATE VIRTUAL TABLE IF NOT EXISTS terms USING fts5 (text, content='', tokenize="{TOKENIZER}");
"""
COLUMNS = ", ".join(Passage._fields)
# A passage is also found by its file's name and its heading.
TERMS_OF_FILE = "id, indexed_text(file || ' ' || heading || ' ' || text) FROM passages WHERE file = ?"


class DocumentIndex:
    """Opening it reads the files that are new or have changed. Threads may share it, and processes its file."""

    def __init__(self, paths: Sequence[str], cache_dir: Path) -> None:
        self.paths = list(paths)
        files, unsupported = find_documents(paths)
        key = (VERSION, unicodedata.unidata_version, [str(Path(path).expanduser().absolute()) for path in paths])
        self._path = cache_dir / f"documents-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.sqlite"
        cache_dir.mkdir(parents=True, exist_ok=True)
        self._lock = RLock()
        self._connection = sqlite3.connect(self._path, timeout=600, check_same_thread=False)
        self._connection.create_function("indexed_text", 1, indexed_text, deterministic=True)
        with self._database() as database:
            database.executescript(SCHEMA)
        self._update(files)
        with self._database() as database:
            for (warnings,) in database.execute("SELECT warnings FROM files WHERE warnings != '[]' ORDER BY name"):
                for warning in json.loads(warnings):
                    log.warning(warning)
            num_files, num_passages = database.execute("SELECT count(DISTINCT file), count(*) FROM passages").fetchone()
        if unsupported:
            log.warning(f"Not read, because they are not documents, text or code: {format_paths(unsupported)}.")
        if not num_passages:
            raise UserError(
                f"There is no text to search in {', '.join(paths)}. Give PDF, DOCX, EPUB, HTML, text or source files."
            )
        log.info(f"Documents: {plural(num_passages, 'passage')} from {plural(num_files, 'file')}")

    def search(self, question: str, limit: int, min_ratio: float = 0) -> list[Passage]:
        """Return the passages that best match a question, by BM25 (Robertson and Zaragoza 2009), the best first.

        Each has at least `min_ratio` times the best one's score.
        """
        with self._database() as database:
            if time.monotonic() >= self._next_scan:
                self._follow_changes()
            if not (terms := self._rarest(query_terms(question))):
                return []
            best = "SELECT rowid, -rank AS score FROM terms WHERE terms MATCH ? ORDER BY rank LIMIT ?"
            query = f"SELECT score, {COLUMNS} FROM ({best}) AS best JOIN passages ON id = best.rowid ORDER BY 1 DESC"
            rows = database.execute(query, (" OR ".join(terms), limit)).fetchall()
        return [Passage(*fields) for score, *fields in rows if score >= min_ratio * rows[0][0]]

    def passages(self) -> Iterator[Passage]:
        """Yield every passage, in the order of the files' names and of the text."""
        with self._database() as database:
            yield from map(Passage._make, database.execute(f"SELECT {COLUMNS} FROM passages ORDER BY file, id"))

    def _rarest(self, terms: list[str]) -> list[str]:
        """Return as many of the rarest terms as MAX_MATCHES allows, and at least one if any occurs."""
        count = "SELECT count(*) FROM (SELECT 1 FROM terms WHERE terms MATCH ? LIMIT ?)"
        matches = {term: self._connection.execute(count, (term, MAX_MATCHES)).fetchone()[0] for term in terms}
        kept: list[str] = []
        total = 0
        for term in sorted(filter(matches.get, terms), key=matches.__getitem__):
            total += matches[term]
            if total <= MAX_MATCHES or not kept:
                kept.append(term)
        return kept

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """Use the connection alone. What is written is committed at the end, or rolled back by an error."""
        try:
            with self._lock, self._connection:
                yield self._connection
        except sqlite3.DatabaseError as error:
            raise UserError(
                f"The index {self._path} cannot be used ({error}). Check the free space, and delete that file: "
                "it is made again from the documents."
            ) from None

    def _follow_changes(self) -> None:
        """Update the index between searches. A path that has gone has no documents for now, and may come back."""
        files: dict[str, Path] = {}
        for given in self.paths:
            try:
                files |= _documents_in(given, len(self.paths) > 1)[0]
            except (UserError, FileNotFoundError) as error:
                log.warning(str(error))
        for warning in self._update(files):
            log.warning(warning)

    def _update(self, files: dict[str, Path]) -> list[str]:
        """Make the index hold these files as they now are. Return the warnings about those that had to be read."""
        start = time.monotonic()
        stamps = {name: _stamp(path) for name, path in files.items()}
        scan_seconds = time.monotonic() - start
        warnings = []
        with FileLock(self._path.with_suffix(".lock")), self._database() as database:
            stored = dict(database.execute("SELECT name, stamp FROM files"))
            for name in stored.keys() - files.keys():
                self._remove(name)
            changed = [name for name, stamp in stamps.items() if stamp is None or stamp != stored.get(name)]
            last_commit = time.monotonic()
            for done, name in enumerate(changed, start=1):
                self._remove(name)
                warnings += self._add(name, files[name], stamps[name])
                if time.monotonic() - last_commit > SECONDS_BETWEEN_COMMITS:  # An interruption then loses little.
                    database.commit()
                    last_commit = time.monotonic()
                    log.info(f"Indexed {done:,} of {plural(len(changed), 'file')}")
        self._next_scan = time.monotonic() + max(SECONDS_BETWEEN_SCANS, 100 * scan_seconds)
        return warnings

    def _remove(self, name: str) -> None:
        # The index keeps no copy of the text, so it has to be told which terms to take out.
        self._connection.execute(f"INSERT INTO terms (terms, rowid, text) SELECT 'delete', {TERMS_OF_FILE}", (name,))
        self._connection.execute("DELETE FROM passages WHERE file = ?", (name,))
        self._connection.execute("DELETE FROM files WHERE name = ?", (name,))

    def _add(self, name: str, path: Path, stamp: str | None) -> list[str]:
        """Index a file, and return the warnings about it. They are stored too, since it is not read again."""
        database = self._connection
        warnings = []
        try:
            passages = read_passages(path, name, lambda remark: warnings.append(f"{path}: {remark}."))
            database.executemany(f"INSERT INTO passages ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)", passages)
        except (UserError, OSError) as error:
            database.execute("DELETE FROM passages WHERE file = ?", (name,))
            warnings = [f"Not read: {error}"]
        database.execute(f"INSERT INTO terms (rowid, text) SELECT {TERMS_OF_FILE}", (name,))
        database.execute("INSERT INTO files VALUES (?, ?, ?)", (name, stamp, json.dumps(warnings)))
        return warnings


def find_documents(paths: Sequence[str]) -> tuple[dict[str, Path], list[Path]]:
    """Return the files to index by the names that replies cite them by, and the files that are of another kind."""
    found = [_documents_in(given, len(paths) > 1) for given in paths]
    named = {name: path for files, _ in found for name, path in files.items()}
    return named, [path for _, others in found for path in others]


def _documents_in(given: str, one_of_several: bool) -> tuple[dict[str, Path], list[Path]]:
    """A file's name is its path inside the given folder. If there are several, it begins with the folder."""
    root = Path(given).expanduser()
    base = root if root.is_dir() else root.parent
    files = {}
    others = []
    for path in local_files(given):
        if path.is_file() and (path == root or suffix(path) in PROSE_SUFFIXES):
            name = path if one_of_several or not root.exists() else path.relative_to(base)
            files[os.fsencode(name.as_posix()).decode(errors="backslashreplace")] = path
        else:
            others.append(path)
    return files, others


def _stamp(path: Path) -> str | None:
    """Return what changes whenever a file does, or None if it is so new that a change could go unnoticed."""
    try:
        stat = path.stat()
    except FileNotFoundError:  # An editor may replace a file while it is listed.
        return None
    is_settled = abs(time.time() - stat.st_ctime) > MIN_FILE_AGE
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}" if is_settled else None
