"""The manual's page of flags, made from the settings. `make docs` writes it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from ..dataset.settings import DataSettings
from ..model.sampling import Sampling
from ..model.settings import DeviceSettings, Settings
from ..trainer.environment import PolicySettings
from ..trainer.settings import TrainSettings
from .commands import COMMANDS, find_command
from .loading import LookupSettings

OPENING = """# Flags

Generated from the settings by `make docs`. Dashes work as well as underscores. Every command also takes
`--config FILE`, a TOML file of its settings, which a flag outranks. With no default shown, a flag is off or automatic.
"""
# Flags that several commands share are listed once.
GROUPS: dict[str, type[Settings]] = {
    "The device": DeviceSettings,
    "Reading data": DataSettings,
    "Finding a model": LookupSettings,
    "Sampling": Sampling,
    "Training": TrainSettings,
    "Reinforcement learning": PolicySettings,
}


def flag_page() -> str:
    commands = {f"kindling {name}": find_command(name)[0] for name in COMMANDS}
    return "\n".join(
        [OPENING, *(line for title, kind in (GROUPS | commands).items() for line in _section(title, kind))]
    )


def _section(title: str, kind: type[Settings]) -> Iterator[str]:
    groups = {name: group for name, group in GROUPS.items() if issubclass(kind, group) and group is not kind}
    known = {_row(field) for group in groups.values() for field in group.fields()}
    yield f"## {title}\n"
    if links := [f"[{name.lower()}](#{name.lower().replace(' ', '-')})" for name in groups]:
        yield f"Takes the flags for: {', '.join(links)}.\n"
    if rows := [_row(field) for field in kind.fields() if _row(field) not in known]:
        yield from ("| flag | default | |", "|---|---|---|", *rows, "")


def _row(field: dataclasses.Field[Any]) -> str:
    about, default = field.metadata, field.default
    names = (
        [field.name.upper()] if about["positional"] else [f"--{name}" for name in (field.name, about["alias"]) if name]
    )
    shown = " ".join(default) if isinstance(default, tuple) else int(default) if default is True else default
    shown = "" if shown is None or shown is False else shown
    choices = f" ({', '.join(about['choices'])})" if about["choices"] else ""
    text = (about["help"] + choices).replace("<", "&lt;").replace("|", "\\|")
    return f"| {', '.join(f'`{name}`' for name in names)} | {shown} | {text} |"


if __name__ == "__main__":
    print(flag_page(), end="")
