"""The SQLite file in the cache that holds some documents' passages, their words and their vectors."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import RLock

from ....base.errors import UserError
from .passages import Passage
from .terms import TOKENIZER, indexed_text

# A passage's id is never used again. Its `content` is a hash, so an edited file keeps its other passages' vectors.
SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS files (name TEXT PRIMARY KEY, stamp TEXT, warnings TEXT);
    CREATE TABLE IF NOT EXISTS passages (
        id INTEGER PRIMARY KEY AUTOINCREMENT, content BLOB,
        file TEXT, heading TEXT, text TEXT, page INT, last_page INT, line INT, row INT, sheet TEXT
    );
    CREATE INDEX IF NOT EXISTS passages_by_file ON passages (file);
    CREATE INDEX IF NOT EXISTS stored_questions ON passages (heading COLLATE NOCASE) WHERE row IS NOT NULL;
    CREATE VIRTUAL TABLE IF NOT EXISTS terms USING fts5 (text, content='', tokenize="{TOKENIZER}");
    CREATE TABLE IF NOT EXISTS vectors (content BLOB, model TEXT, vector BLOB, PRIMARY KEY (content, model));
"""
COLUMNS = ", ".join(Passage._fields)


class Database:
    """Threads may share it, and processes its file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = RLock()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            for file in (self.lock_path, path):  # SQLite would not say why it cannot write.
                if not (file.exists() and os.access(file, os.W_OK)):
                    file.open("ab").close()
        except OSError as error:
            raise UserError(
                f"The documents' index cannot be written in {path.parent}: {error.strerror}. Give another --save_dir."
            ) from None
        self._connection = sqlite3.connect(path, timeout=600, check_same_thread=False)
        self._connection.create_function("indexed_text", 1, indexed_text, deterministic=True)
        with self.use() as connection:
            connection.executescript(SCHEMA)

    @property
    def lock_path(self) -> Path:
        return self.path.with_suffix(".lock")

    @contextmanager
    def use(self) -> Iterator[sqlite3.Connection]:
        """Have the connection alone. What is written is committed at the end, or rolled back by an error.

        Never wait for the device meanwhile, since the thread that has it may be waiting for this.
        """
        try:
            with self._lock, self._connection:
                yield self._connection
        except sqlite3.DatabaseError as error:
            raise UserError(
                f"The index {self.path} cannot be used ({error}). Check the free space, and delete that file: "
                "it is made again from the documents."
            ) from None

    def passages(self, ids: Iterable[int]) -> dict[int, Passage]:
        """Return those of these passages that still exist."""
        query = f"SELECT id, {COLUMNS} FROM passages WHERE id IN (SELECT value FROM json_each(?))"
        with self.use() as connection:
            rows = connection.execute(query, (json.dumps(list(map(int, ids))),))
            return {id_: Passage(*fields) for id_, *fields in rows}
