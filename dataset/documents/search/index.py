"""The index of some documents, which follows their files as they change, and ranks their passages for a question."""

import hashlib
import heapq
import json
import logging
import os
import sqlite3
import time
import unicodedata
from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from ....base.errors import UserError
from ....base.wording import plural
from ...files.file_types import PROSE_SUFFIXES, ROW_SUFFIXES, TABLE_SUFFIXES, WORKBOOK_SUFFIXES, suffix
from ...files.paths import MIN_FILE_AGE, format_paths, local_files
from .bm25 import with_reference, word_scores
from .database import COLUMNS, Database
from .faq import table_passages
from .meanings import Meanings, dot_products
from .passages import Passage, read_passages
from .terms import is_bare_name
from .vectors import VectorStore, content_hash

log = logging.getLogger(__name__)

VERSION = 2  # Raise it whenever the same files would give other passages, terms or vectors.
SECONDS_BETWEEN_SCANS = 2
SECONDS_BETWEEN_COMMITS = 10
# A passage is also found by its file's name and its heading.
TERMS_OF_FILE = "id, indexed_text(file || ' ' || heading || ' ' || text) FROM passages WHERE file = ?"

# score = likeness of meaning + weight * BM25. These were chosen on validation data: see benchmarks/learning.md.
WORD_WEIGHT = 0.25
WORD_WEIGHT_IN_ROWS = 0.1  # A stored question is short, so the words that it shares with another say less.
HUB_WEIGHT = 0.5
MIN_SCORE = 0.44
MIN_SCORE_BY_WORDS_ALONE = 0.25
REFERENCE_BONUS = 2.0  # For the words of a passage that has the very number which is asked about.
SAME_QUESTION_SCORE = 2.0  # A stored question that is typed as it stands always comes first.
EMBEDDED_FOR_A_QUESTION = 6  # While vectors are lacking, this many of the best passages by words get theirs at once.


class Match(NamedTuple):
    passage: Passage
    score: float
    fits: bool  # Whether it is good enough to answer from.


class DocumentIndex:
    """Opening it reads the files that are new or have changed. Without `meanings`, it matches only words."""

    def __init__(
        self, paths: Sequence[str], cache_dir: Path, meanings: Meanings | None = None, in_background: bool = False
    ) -> None:
        """With `in_background`, a thread makes a large collection's vectors. Others must then take device turns."""
        self.paths = list(paths)
        files, unsupported = find_documents(paths)
        key = (VERSION, unicodedata.unidata_version, [str(Path(path).expanduser().absolute()) for path in paths])
        self._database = Database(cache_dir / f"documents-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.sqlite")
        self._update(files)
        with self._database.use() as connection:
            for (warnings,) in connection.execute("SELECT warnings FROM files WHERE warnings != '[]' ORDER BY name"):
                for warning in json.loads(warnings):
                    log.warning(warning)
            counts = dict(connection.execute("SELECT file, count(*) FROM passages GROUP BY file"))
        self.files_read, num_passages = sorted(counts), sum(counts.values())
        if unsupported:
            log.warning(f"Not read, because they are not documents, text or code: {format_paths(unsupported)}.")
        if not num_passages:
            raise UserError(
                f"There is no text to search in {', '.join(paths)}. Give PDF, DOCX, PPTX, EPUB, HTML, email, text or "
                "source files, or a table of questions and answers."
            )
        log.info(f"Documents: {plural(num_passages, 'passage')} from {plural(len(counts), 'file')}")
        self.vectors = VectorStore(self._database, meanings, in_background) if meanings else None

    def search(self, question: str, limit: int) -> list[Passage]:
        """Return the passages that are nearest to a question, the best first, whether or not they fit it."""
        return [match.passage for match in self.matches(question, limit)]

    def matches(self, question: str, limit: int) -> list[Match]:
        """Return the same with their scores. None comes from a file that has been changed or deleted since."""
        if time.monotonic() >= self._next_scan:
            self._follow_changes()
        matches = self._rank(question, limit)
        if not all(self._is_current(match.passage.file) for match in matches):
            self._follow_changes()
            matches = self._rank(question, limit)
        return matches

    def wait_for_vectors(self) -> None:
        """Embed every passage now, so that no result depends on how far that had got."""
        if self.vectors:
            self.vectors.complete()

    def passages(self) -> Iterator[Passage]:
        """Yield every passage, in the order of the files' names and of the text."""
        with self._database.use() as connection:
            yield from map(Passage._make, connection.execute(f"SELECT {COLUMNS} FROM passages ORDER BY file, id"))

    def _rank(self, question: str, limit: int) -> list[Match]:
        with self._database.use() as connection:
            by_words = word_scores(connection, question)
            referred_to = with_reference(connection, question)
            same = "SELECT id FROM passages WHERE row IS NOT NULL AND heading = ? COLLATE NOCASE"
            typed = question.strip().encode(errors="replace").decode()
            best = {id_: SAME_QUESTION_SCORE for (id_,) in connection.execute(same, (typed,))}
        by_words |= {id_: by_words.get(id_, 0) + REFERENCE_BONUS for id_ in referred_to or ()}
        if self.vectors:
            ranked, least = _with_meaning(self.vectors, question, by_words, limit), MIN_SCORE
        else:
            ranked, least = heapq.nlargest(limit, by_words.items(), key=itemgetter(1)), MIN_SCORE_BY_WORDS_ALONE
        best |= {id_: score for id_, score in ranked if id_ not in best}

        def match(id_: int, passage: Passage) -> Match:
            if passage.row:  # A stored answer is a general one, which holds whatever number is asked about.
                fits = best[id_] >= least or is_bare_name(question, passage.heading)
            elif referred_to is not None:
                fits = id_ in referred_to
            else:
                fits = best[id_] >= least or is_bare_name(question, passage.with_heading)
            return Match(passage, best[id_], fits)

        passages = self._database.passages(best)
        return [match(id_, passages[id_]) for id_ in best if id_ in passages][:limit]

    def _is_current(self, name: str) -> bool:
        with self._database.use() as connection:
            stored = connection.execute("SELECT stamp FROM files WHERE name = ?", (name,)).fetchone()
        stamp = _stamp(self._files[name]) if name in self._files else None
        return stamp is not None and stored == (stamp,)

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
        with self._database.use() as connection, FileLock(self._database.lock_path):
            stored = dict(connection.execute("SELECT name, stamp FROM files"))
            for name in stored.keys() - files.keys():
                _remove(connection, name)
            changed = [name for name, stamp in stamps.items() if stamp is None or stamp != stored.get(name)]
            last_commit = time.monotonic()
            for done, name in enumerate(changed, start=1):
                _remove(connection, name)
                is_named = any(files[name] == Path(given).expanduser() for given in self.paths)
                warnings += _add(connection, name, files[name], stamps[name], is_named)
                if time.monotonic() - last_commit > SECONDS_BETWEEN_COMMITS:  # An interruption then loses little.
                    connection.commit()
                    last_commit = time.monotonic()
                    log.info(f"Indexed {done:,} of {plural(len(changed), 'file')}")
            if changed or stored.keys() - files.keys():
                connection.execute("DELETE FROM vectors WHERE content NOT IN (SELECT content FROM passages)")
            connection.commit()  # The next process to get the lock must see all of this.
            self._files = files
        self._next_scan = time.monotonic() + max(SECONDS_BETWEEN_SCANS, 100 * scan_seconds)
        return warnings


def _with_meaning(store: VectorStore, question: str, by_words: dict[int, float], limit: int) -> list[tuple[int, float]]:
    """Return the ids and scores of the best passages, by meaning and words together.

    A passage that is like all the others is a hub, which comes near to every question. So it is ranked a little lower.
    """
    matrix = store.follow()
    _, places, found = np.intersect1d(matrix.ids, list(by_words), assume_unique=True, return_indices=True)
    words = np.zeros(len(matrix.ids), np.float32)
    words[places] = np.array(list(by_words.values()))[found]
    store.make(matrix, places[np.argsort(-words[places])[:EMBEDDED_FOR_A_QUESTION]])
    (asked,) = store.meanings.of_questions(question)
    words *= np.where(matrix.is_row, WORD_WEIGHT_IN_ROWS, WORD_WEIGHT)
    mean = matrix.vector_sum / max(1, len(matrix.ids))
    best = np.argsort(-dot_products(matrix.vectors, asked - HUB_WEIGHT * mean) - words)[:limit]
    scores = dot_products(matrix.vectors[best], asked) + words[best]
    return list(zip(matrix.ids[best].tolist(), scores.tolist(), strict=True))


def _remove(connection: sqlite3.Connection, name: str) -> None:
    # The index keeps no copy of the text, so it has to be told which terms to take out.
    connection.execute(f"INSERT INTO terms (terms, rowid, text) SELECT 'delete', {TERMS_OF_FILE}", (name,))
    connection.execute("DELETE FROM passages WHERE file = ?", (name,))
    connection.execute("DELETE FROM files WHERE name = ?", (name,))


def _add(connection: sqlite3.Connection, name: str, path: Path, stamp: str | None, is_named: bool) -> list[str]:
    """Index a file, and return the warnings about it. They are stored too, since it is not read again."""
    warnings = []

    def note(remark: str) -> None:
        warnings.append(f"{path}: {remark}.")

    try:
        is_table = suffix(path) in ROW_SUFFIXES
        passages = table_passages(path, name, note, is_named) if is_table else read_passages(path, name, note)
        insert = f"INSERT INTO passages (content, {COLUMNS}) VALUES (?{', ?' * len(Passage._fields)})"
        connection.executemany(insert, ((content_hash(passage), *passage) for passage in passages))
    except (UserError, OSError) as error:
        connection.execute("DELETE FROM passages WHERE file = ?", (name,))
        warnings = [f"Not read: {error}"]
    connection.execute(f"INSERT INTO terms (rowid, text) SELECT {TERMS_OF_FILE}", (name,))
    connection.execute("INSERT INTO files VALUES (?, ?, ?)", (name, stamp, json.dumps(warnings)))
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
        if path.is_file() and (path == root or suffix(path) in (*PROSE_SUFFIXES, *TABLE_SUFFIXES, *WORKBOOK_SUFFIXES)):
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
