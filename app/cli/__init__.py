"""The `kindling` command, and the same command line for the files in `scripts/`.

A command's module is imported only when it runs, so `kindling --help` needs no torch.
"""

import gc
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import TYPE_CHECKING, Any, TypeVar

from .commands import COMMANDS, find_command, overview
from .console import show_logs
from .failures import reporting_failures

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
        run(arguments[0], arguments[1:])


def run(name: str, argv: Sequence[str] | None = None) -> None:
    """Run the command of this name, with the program's own arguments by default."""
    with reporting_failures(), _importing_quickly():
        settings_class, action = find_command(name)
        from ...trainer.algorithm import Stage
        from ...trainer.train import train
    if isinstance(action, Stage):
        with training_command(action, argv) as (settings, world):
            train(action, settings, world)
    else:
        with command(name, settings_class, argv) as settings:
            action(settings)


@contextmanager
def command(name: str, settings_class: type[S], argv: Sequence[str] | None = None) -> Iterator[S]:
    """Parse a command's flags into its settings. A user's mistake inside the block ends with one message."""
    from ...device.proof.fast_path import keep_proofs_in
    from .flags import parse

    show_logs()
    with reporting_failures():
        settings = parse(settings_class, sys.argv[1:] if argv is None else argv, name, COMMANDS[name])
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
