"""The `kindling` command, and the same command line for the files in `scripts/`.

A command's module is imported only when it runs, so `kindling --help` needs no torch.
"""

import errno
import gc
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from ...base.errors import UserError
from ...base.interrupt import raising_on_termination
from .commands import find_command, overview
from .console import printable, show_logs

if TYPE_CHECKING:
    from ...base.settings import Settings
    from ...device.distributed.world import World
    from ...trainer.algorithm import Stage
    from ...trainer.settings import TrainSettings

S = TypeVar("S", bound="Settings")
T = TypeVar("T", bound="TrainSettings")


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(overview())
    elif arguments[0] == "--version":
        print(f"kindling {metadata.version('kindling-lm')}")
    else:
        _run(arguments[0], arguments[1:])


def _run(name: str, argv: Sequence[str]) -> None:
    with _reporting_failures(), _importing_quickly():
        settings_class, action = find_command(name)
    if callable(action):
        with command(name, settings_class, argv) as settings:
            action(settings)
    else:
        from ...trainer.train import train

        with training_command(action, argv) as (settings, world):
            train(action, settings, world)


@contextmanager
def command(name: str, settings_class: type[S], argv: Sequence[str] | None = None) -> Iterator[S]:
    """Parse a command's flags into its settings. A user's mistake inside the block ends with one message."""
    from ...device.proof.fast_path import keep_proofs_in
    from .flags import parse

    show_logs()
    with _reporting_failures():
        settings = parse(settings_class, sys.argv[1:] if argv is None else argv, name)
        keep_proofs_in(settings.flat().get("save_dir"))
        yield settings


@contextmanager
def training_command(stage: "Stage[T, Any]", argv: Sequence[str] | None = None) -> Iterator[tuple[T, "World"]]:
    """Do the same for a training command, and join the other ranks if `torchrun` started it."""
    from ...device.choice import choose_device
    from ...device.distributed.world import process_group

    with (
        command(stage.name, stage.settings, argv) as settings,
        process_group(choose_device(settings.hardware.device)) as world,
    ):
        if not world.is_main:
            logging.getLogger("kindling").setLevel(logging.ERROR)
        yield settings, world


@contextmanager
def _importing_quickly() -> Iterator[None]:
    """Keep the garbage collector from scanning torch's objects, which takes a second at the start and at the exit."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _reporting_failures() -> Iterator[None]:
    """A user's mistake ends in one message and exit status 2. Anything else is a bug, and keeps its traceback."""
    try:
        with raising_on_termination():
            yield
    except UserError as error:
        _fail(str(error))
    except BrokenPipeError:
        sys.exit(141)  # The program that was reading, such as `head`, has closed the pipe.
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EFBIG):
            remedy = "free some space, then run again (a single training stage: with --from_resume 1)"
            _fail(f"The disk is full ({error}). What was saved before is intact: {remedy}.")
        if error.filename:
            _fail(f"{error.filename}: {error.strerror}. Check the path and its permissions.")
        _fail(str(error))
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


def _fail(message: str) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(2)
