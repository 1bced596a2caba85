"""Messages go to standard error, and no text from a file or a model can act on the terminal."""

import io
import logging
import re
import sys


def printable(text: str) -> str:
    """Without control characters, which could move the cursor or retitle the window."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time: a progress bar replaces sys.stderr in order to keep itself below the messages.
        print(prefix + printable(self.format(record)), file=sys.stderr, flush=True)


def show_logs() -> None:
    logger = logging.getLogger("kindling")
    logger.setLevel(logging.INFO)
    logger.handlers = [_Handler()]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A Windows code page cannot show every character.
