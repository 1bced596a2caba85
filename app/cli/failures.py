"""Turn each kind of failure into a message and an exit status."""

import errno
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from ...base.errors import UserError
from ...base.interrupt import raising_on_termination
from .console import printable


@contextmanager
def reporting_failures() -> Iterator[None]:
    """A user's mistake ends in one message and exit status 2. Anything else is a bug, and keeps its traceback."""
    try:
        with raising_on_termination():
            yield
    except UserError as error:
        _fail(str(error))
    except BrokenPipeError:
        sys.exit(141)  # The program that was reading, such as `head`, has closed the pipe.
    except OSError as error:
        _fail(_describe(error))
    except UnicodeEncodeError as error:
        if "surrogates" not in error.reason:
            raise
        nearby = error.object[max(0, error.start - 60) : error.end + 20]
        _fail(f"{nearby!a} is not valid UTF-8. If it is the name of a file or a folder, rename that.")
    except RuntimeError as error:
        from ...device.memory import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        _fail("Out of memory. Try a smaller --batch_size, --max_seq_len or model, or --gradient_checkpointing 1.")
    except KeyboardInterrupt as stop:
        with suppress(BrokenPipeError):
            logging.getLogger("kindling").info(str(stop) or "Stopped.")
        sys.exit(getattr(stop, "exit_status", 130))


def _describe(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EFBIG):
        return (
            f"The disk is full ({error}). What was saved before is intact: "
            "free some space, then run again (a single training stage: with --from_resume 1)."
        )
    if error.filename:
        return f"{error.filename}: {error.strerror}. Check the path and its permissions."
    return str(error)


def _fail(message: str) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(2)
