"""Generate docs/flags.md from the settings. `make docs` runs this."""

from collections.abc import Iterable, Iterator

from ...base.settings import Flag, Settings
from ...dataset.settings import DataSettings
from ...device.settings import DeviceSettings
from ...eval.episodes.settings import EpisodeSettings
from ...model.inference.sampling import Sampling
from ...trainer.rl.settings import RolloutSettings
from ...trainer.settings import TrainSettings
from ..inference_settings import AssistantSettings, LookupSettings
from .commands import COMMANDS, find_command
from .flags import shown_default

INTRODUCTION = """# Flags

Generated from the settings by `make docs`. Dashes work as well as underscores. Every command also takes
`--config FILE`, a TOML file of its settings, which a flag overrides. With no default shown, a flag is off or automatic.
"""
# The flags that several commands share are listed once, in these sections.
SHARED: dict[str, type[Settings]] = {
    "The device": DeviceSettings,
    "Reading data": DataSettings,
    "Finding a model": LookupSettings,
    "Sampling": Sampling,
    "Chatting": AssistantSettings,
    "Training": TrainSettings,
    "Environments and rewards": EpisodeSettings,
    "Reinforcement learning": RolloutSettings,
}


def flag_page() -> str:
    commands = {f"kindling {name}": find_command(name)[0] for name in COMMANDS}
    lines = [INTRODUCTION]
    for title, settings in (SHARED | commands).items():
        lines += _section(title, settings)
    return "\n".join(lines)


def _section(title: str, settings: type[Settings]) -> Iterator[str]:
    """Link to the shared sections that apply, and list the flags that they lack or that have another default here."""
    flags = settings.flags()
    included = {
        name: shared.flags()
        for name, shared in SHARED.items()
        if shared is not settings and shared.flags().keys() <= flags.keys()
    }
    listed = {row for shared_flags in included.values() for row in _rows(shared_flags.values())}
    yield f"## {title}\n"
    if links := [f"[{name.lower()}](#{name.lower().replace(' ', '-')})" for name in included]:
        yield f"Takes the flags for: {', '.join(links)}.\n"
    if rows := [row for row in _rows(flags.values()) if row not in listed]:
        yield from ("| flag | default | |", "|---|---|---|", *rows, "")


def _rows(flags: Iterable[Flag]) -> Iterator[str]:
    for flag in flags:
        names = [flag.name.upper()] if flag.positional else [f"--{name}" for name in (flag.name, flag.alias) if name]
        choices = f" ({', '.join(flag.limits.choices)})" if flag.limits.choices else ""
        text = (flag.help + choices).replace("<", "&lt;").replace("|", "\\|")
        yield f"| {', '.join(f'`{name}`' for name in names)} | {shown_default(flag)} | {text} |"


if __name__ == "__main__":
    print(flag_page(), end="")
