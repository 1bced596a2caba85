"""Make a command's flags from its settings class. A flag overrides a --config file, and that overrides a default."""

import argparse
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ...base.errors import UserError
from ...base.settings import Flag, S
from .commands import COMMANDS
from .values import check_values, from_values, read_toml, suggest_setting

BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def parse(settings: type[S], argv: Sequence[str], name: str) -> S:
    """Return the settings that these arguments give to the command of this name."""
    flags = settings.flags()
    parser = _make_parser(flags, name)
    aliases = {flag.alias for flag in flags.values() if flag.alias}
    values = vars(parser.parse_intermixed_args(_normalize(argv, {*flags, *aliases, "config", "help"})))
    if "config" in values and "config" not in flags:
        path = Path(values.pop("config")).expanduser()
        values = check_values(settings, read_toml(path), path) | values
    return from_values(settings, values, parser.prog)


def _make_parser(flags: dict[str, Flag], name: str) -> argparse.ArgumentParser:
    """The help opens with an example and the common flags. The command's own follow, and then the shared groups."""
    command, program = COMMANDS[name], f"kindling {name}"
    parser = _Parser(
        program,
        usage="%(prog)s [flags]",
        description=f"{command.summary[0].upper()}{command.summary[1:]}.\n\nExample:\n  {program} {command.example}",
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=30),
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        add_help=False,
    )
    common = command.common_flags.split()
    sections = {"Common flags": [flags[name] for name in common]}
    for flag in flags.values():
        if flag.name not in common:
            sections.setdefault(flag.group, []).append(flag)
    for title, members in sections.items():
        section = parser.add_argument_group(title)
        for flag in members:
            names, options = _argument(flag)
            section.add_argument(*names, **options)
    general = parser.add_argument_group("General")
    if "config" not in flags:  # The quickstart has its own, which may be a whole recipe.
        general.add_argument("--config", metavar="FILE", help="a TOML file with any of these settings")
    general.add_argument("-h", "--help", action="help", help="show this help")
    return parser


def _argument(flag: Flag) -> tuple[list[str], dict[str, Any]]:
    """Return the names and the options of a flag, for `add_argument`."""
    text = flag.help
    if flag.limits.choices:
        text += f"; one of {', '.join(flag.limits.choices)}"
    if default := shown_default(flag):
        text += f" (default: {default})"
    options: dict[str, Any] = {"help": text.replace("%", "%%")}
    if flag.positional:
        return [flag.name], options | {"nargs": "*" if flag.type is tuple else "?", "metavar": flag.name.upper()}
    if flag.type is bool:
        options |= {"type": _boolean, "nargs": "?", "const": True, "metavar": "0|1"}
    elif flag.type is tuple:
        options |= {"nargs": "+", "action": "extend", "metavar": "PATH" if flag.name.endswith("path") else "NAME"}
    elif flag.limits.choices:
        options |= {"type": str.lower, "metavar": "NAME"}
    else:
        options |= {"type": flag.type, "metavar": {int: "N", float: "X"}.get(flag.type, "TEXT")}
    return [f"--{name}" for name in (flag.name, flag.alias) if name], options


def shown_default(flag: Flag) -> str:
    """Return a flag's default as it would be typed, or "" if it is off or automatic."""
    if flag.default is None or flag.default is False:
        return ""
    if isinstance(flag.default, tuple):
        return " ".join(flag.default)
    return "1" if flag.default is True else str(flag.default)


def _normalize(argv: Sequence[str], known: Collection[str]) -> list[str]:
    """Accept dashes for underscores, and values such as -5+3 that argparse would take for flags."""
    words: list[str] = []
    for word in argv:
        flag, equals, value = word.partition("=")
        awaits_value = bool(words) and words[-1].startswith("--") and "=" not in words[-1]
        if word.startswith("--") and " " not in flag:
            name = flag[2:].replace("-", "_")
            if name not in known:
                raise UserError(f"Unknown flag {flag}.{suggest_setting(name, known, '--')}")
            words.append(f"--{name}{equals}{value}")
        elif word.startswith("-") and word != "-h" and awaits_value:
            words[-1] += f"={word}"
        else:
            words.append(word)
    if any(word.partition("=")[0] == "--weight" for word in words):
        # In MiniMind, --weight names the model, and --load_from then names the tokenizer.
        return [re.sub("^--load_from(?==|$)", "--tokenizer", word) for word in words]
    return words


def _boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise argparse.ArgumentTypeError(f"expected 0 or 1, not {text!r}")
    return BOOLEANS[text.lower()]
