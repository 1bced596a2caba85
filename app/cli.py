"""The `kindling` command, and how each kind of failure ends it."""

import errno
import logging
import sys
from collections.abc import Sequence

from ..device.errors import UserError
from .commands import COMMANDS, find_command
from .console import printable, show_logs


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        listing = "\n".join(f"  {name:<12}{command.summary}" for name, command in COMMANDS.items())
        print(f"usage: kindling COMMAND [flags]\n\n{listing}\n\n`kindling COMMAND --help` lists a command's flags.")
        return
    run(arguments[0], arguments[1:])


def run(name: str, argv: Sequence[str] | None = None) -> None:
    """A user's mistake ends in one message and exit status 2. Anything else is a bug, and keeps its traceback."""
    show_logs()
    try:
        _dispatch(name, sys.argv[1:] if argv is None else argv)
    except UserError as error:
        _fail(str(error))
    except BrokenPipeError:
        sys.exit(141)  # Whoever was reading, such as `head`, has had enough.
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EFBIG):
            _fail(
                f"The disk is full ({error}). What was saved before is intact: "
                "free some space, then run again (a single training stage: with --from_resume 1)."
            )
        _fail(
            f"{error.filename}: {error.strerror}. Check the path and its permissions." if error.filename else str(error)
        )
    except RuntimeError as error:
        from ..device.memory import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        _fail("Out of memory. Try a smaller --batch_size, --max_seq_len or model, or --gradient_checkpointing 1.")
    except KeyboardInterrupt as stop:
        logging.getLogger("kindling").info(str(stop) or "Stopped.")
        sys.exit(getattr(stop, "exit_status", 130))


def _dispatch(name: str, argv: Sequence[str]) -> None:
    kind, action = find_command(name)
    from ..device.choice import choose_device
    from ..device.ranks import joined
    from ..trainer.algorithm import Stage
    from ..trainer.train import train
    from .flags import parse

    settings = parse(kind, argv, f"kindling {name}", COMMANDS[name].summary)
    if not isinstance(action, Stage):
        action(settings)
        return
    with joined(choose_device(settings.device)) as ranks:
        if not ranks.leads:
            logging.getLogger("kindling").setLevel(logging.ERROR)
        train(action, settings, ranks)


def _fail(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(2)
