"""Print logs and tables, and keep text from files and models from controlling the terminal."""

import errno
import io
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table

from ...base.interrupt import request_stop


def printable(text: str) -> str:
    """Return the text without control characters, which could move the cursor or retitle the window."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    """Print rows under the first one's keys. The lines are not wrapped to the terminal's width."""
    table = Table(*rows[0], box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row.values()))
    Console(markup=False, highlight=False, emoji=False, width=240).print(table)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # sys.stderr is looked up each time, because a progress bar replaces it in order to stay below the messages.
        try:
            print(prefix + printable(self.format(record)), file=sys.stderr, flush=True)
        except OSError as error:
            # Nobody is reading any more. A run must not die of that: it saves, and a closed pipe also stops it.
            if error.errno not in (errno.EIO, errno.EPIPE) or (error.errno == errno.EPIPE and not request_stop()):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def show_logs() -> None:
    """Print Kindling's log messages to standard error."""
    logger = logging.getLogger("kindling")
    logger.setLevel(logging.INFO)
    logger.handlers = [_StderrHandler()]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A Windows code page cannot show every character.


@contextmanager
def quietly() -> Iterator[None]:
    """Hide log messages and warnings, such as those of a run that is only a check."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
