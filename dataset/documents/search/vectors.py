"""The vectors of an index's passages. They are stored in its file, and searched as one matrix in memory."""

import atexit
import hashlib
import logging
import time
from collections.abc import Iterable
from threading import Event, Thread
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....base.errors import UserError
from ....device.turns import give_way
from ....model.embedder import Vectors
from .database import Database
from .meanings import Meanings
from .passages import Passage

log = logging.getLogger(__name__)

CHARS_PER_TOKEN = 4
BATCHES_AT_ONCE = 32  # With up to this much to do, no question is answered before it is done.
PROGRESS_SECONDS = 5
PROGRESS_SHARE = 0.05


def content_hash(passage: Passage) -> bytes:
    """Return a hash of all that a passage's vector depends on."""
    return hashlib.sha256(repr((passage.heading, passage.text, bool(passage.row))).encode()).digest()[:16]


class Matrix(NamedTuple):
    """Each array has an entry for each passage that the index had when it was read."""

    ids: NDArray[np.int64]  # In rising order.
    is_row: NDArray[np.bool_]  # Whether it is a row of questions and answers.
    chars_left: NDArray[np.int64]  # Its length while it has no vector, and then 0.
    vectors: Vectors  # Zero while it has none.
    vector_sum: Vectors
    total_chars: int

    @property
    def share_done(self) -> float:
        return 1 - int(self.chars_left.sum()) / max(1, self.total_chars)

    def put(self, place: int, vector: NDArray[np.float16]) -> None:
        self.vector_sum[:] += vector - self.vectors[place]
        self.vectors[place], self.chars_left[place] = vector, 0


class VectorStore:
    matrix: Matrix

    def __init__(self, database: Database, meanings: Meanings, in_background: bool) -> None:
        self.meanings = meanings
        self._database = database
        self._model = meanings.embedder.saved.digest
        self._batch_chars = CHARS_PER_TOKEN * meanings.embedder.batch_tokens
        self._in_background = in_background
        self._state: tuple[int, int] | None = None
        self._stop = Event()
        self.follow()

    def follow(self) -> Matrix:
        """Return the matrix of the passages as they now are. Any that lack a vector get one now, or if many, later."""
        with self._database.use() as connection:
            state = connection.execute("SELECT count(*), (SELECT max(id) FROM passages) FROM passages").fetchone()
            if state == self._state:
                return self.matrix
            self._stop.set()
            self._state, self._stop = state, Event()
            self.matrix = matrix = self._read()
            stop = self._stop
        if matrix.chars_left.sum() <= BATCHES_AT_ONCE * self._batch_chars:
            self.complete()
        elif self._in_background:
            log.info("The documents can be asked now. The search gets better as their vectors are made.")
            thread = Thread(target=self._complete_quietly, args=(stop,), name="embedding", daemon=True)
            thread.start()
            # A thread that is inside torch when Python ends aborts the process. These run in the reverse order.
            atexit.register(thread.join)
            atexit.register(stop.set)
        return matrix

    def complete(self, stop: Event | None = None) -> None:
        """Make the vectors that are lacking, the shortest passages first. Given `stop`, other threads go first."""
        matrix = self.matrix
        waiting = np.argsort(matrix.chars_left, kind="stable")[np.count_nonzero(matrix.chars_left == 0) :]
        batch_numbers = matrix.chars_left[waiting].cumsum() // self._batch_chars
        started = logged_at = time.monotonic()
        first_share = logged_share = matrix.share_done
        for batch in np.split(waiting, np.flatnonzero(np.diff(batch_numbers)) + 1):
            if stop and give_way(stop):
                return
            self.make(matrix, batch)
            now, share = time.monotonic(), matrix.share_done
            is_news = share >= min(1, logged_share + PROGRESS_SHARE) or (logged_at == started and share > first_share)
            if is_news and now - logged_at >= PROGRESS_SECONDS:
                minutes = (now - started) * (1 - share) / max(share - first_share, 1e-9) / 60
                log.info(f"Embedding the documents: {share:.0%}" + (f", {minutes:.1f} min left" if share < 1 else ""))
                logged_at, logged_share = now, share

    def make(self, matrix: Matrix, places: Iterable[int]) -> None:
        """Give a vector to each of the passages at these places that has none, and store it."""
        place_of = {int(matrix.ids[place]): place for place in places if matrix.chars_left[place]}
        if passages := self._database.passages(place_of):
            vectors = self.meanings.of_passages(list(passages.values())).astype(np.float16)
            rows = [(self._model, vector.tobytes(), id_) for id_, vector in zip(passages, vectors, strict=True)]
            with self._database.use() as connection:
                insert = "INSERT OR IGNORE INTO vectors SELECT content, ?, ? FROM passages WHERE id = ?"
                connection.executemany(insert, rows)
                for id_, vector in zip(passages, vectors, strict=True):
                    matrix.put(place_of[id_], vector)

    def _complete_quietly(self, stop: Event) -> None:
        try:
            self.complete(stop)
        except (UserError, RuntimeError) as error:
            log.warning(f"The rest of the documents are found only by their words. Embedding them failed: {error}")

    def _read(self) -> Matrix:
        lengths = "SELECT id, row IS NOT NULL, length(heading) + length(text) FROM passages ORDER BY id"
        stored = "SELECT id, vector FROM passages JOIN vectors USING (content) WHERE model = ?"
        with self._database.use() as connection:
            ids, is_row, chars = np.array(connection.execute(lengths).fetchall(), np.int64).reshape(-1, 3).T.copy()
            width = self.meanings.embedder.width
            vectors, vector_sum = np.zeros((len(ids), width), np.float32), np.zeros(width, np.float32)
            matrix = Matrix(ids, is_row > 0, chars, vectors, vector_sum, int(chars.sum()))
            place_of = {id_: place for place, id_ in enumerate(ids.tolist())}
            for id_, vector in connection.execute(stored, (self._model,)):
                if id_ in place_of:  # Another process may have added it since.
                    matrix.put(place_of[id_], np.frombuffer(vector, np.float16))
        return matrix
