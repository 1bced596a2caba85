"""Make a command's flags from its settings class. A default ranks below a --config file, and that below a flag."""

import argparse
import difflib
import tomllib
import types
import typing
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ..device.errors import UserError
from ..model.settings import Settings

S = TypeVar("S", bound=Settings)

TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def parse(settings: type[S], argv: Sequence[str], program: str, summary: str = "") -> S:
    kinds = _kinds(settings)
    parser = _Parser(
        program, usage="%(prog)s [flags]", description=summary, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    for field in settings.fields():
        _add_flag(parser, field.name, kinds[field.name], field.default, **field.metadata)
    parser.add_argument("--config", metavar="FILE", help="a TOML file with any of these settings")

    aliases = {field.metadata["alias"] for field in settings.fields()} - {None}
    values = vars(parser.parse_args(_normalise(argv, {*kinds, *aliases, "config", "help"})))
    if "config" in values:
        values = read_config(Path(values.pop("config")), kinds) | values
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
    return settings(**values, typed=frozenset(values))


def read_config(path: Path, kinds: dict[str, type]) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML in UTF-8: {error}") from None
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in kinds:
            raise UserError(f"{path}: unknown setting {key}.{_suggestion(name, kinds)}")
        kind: Any = kinds[name]
        if (kind, type(value)) in ((float, int), (tuple, list), (tuple, str)) or (kind is bool and value in (0, 1)):
            value = (value,) if isinstance(value, str) else kind(value)
        if type(value) is not kind or (kind is tuple and not all(isinstance(item, str) for item in value)):
            expected = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}
            raise UserError(f"{path}: {key} must be {expected.get(kind, 'text, or a list of texts')}, not {value!r}.")
        values[name] = value
    return values


def _kinds(settings: type[Settings]) -> dict[str, type]:
    """Each setting's type, without its `| None`."""
    hints = typing.get_type_hints(settings)
    plain = {
        name: typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else hint for name, hint in hints.items()
    }
    return {field.name: typing.get_origin(plain[field.name]) or plain[field.name] for field in settings.fields()}


def _add_flag(
    parser: argparse.ArgumentParser,
    name: str,
    kind: type,
    default: Any,
    help: str,
    choices: Sequence[str] | None,
    alias: str | None,
    positional: bool,
    **_limits: object,
) -> None:
    shown = "" if default in (None, (), "", False) else f" (default: {int(default) if kind is bool else default})"
    options: dict[str, Any] = {
        "type": str.lower if choices else kind,
        "metavar": "|".join(choices) if choices else {int: "N", float: "X"}.get(kind, "TEXT"),
    }
    if kind is bool:
        options = {"type": _truth, "nargs": "?", "const": True, "metavar": "0|1"}
    elif kind is tuple:
        options = {"nargs": "+", "action": "extend", "metavar": "PATH"}
    names = [f"--{spelling}" for spelling in (name, alias) if spelling]
    if positional:
        names, options = [name], options | {"nargs": "?", "type": None}
    parser.add_argument(*names, help=(help + shown).replace("%", "%%"), **options)


def _normalise(argv: Sequence[str], known: Collection[str]) -> list[str]:
    """Accept dashes for underscores, and values such as -5+3 that argparse would take for flags."""
    words: list[str] = []
    for word in argv:
        flag, equals, value = word.partition("=")
        if word.startswith("--") and " " not in flag:
            name = flag[2:].replace("-", "_")
            if name not in known:
                raise UserError(f"Unknown flag {flag}.{_suggestion(name, known, '--')}")
            words.append(f"--{name}{equals}{value}")
        elif word.startswith("-") and word != "-h" and words and words[-1].startswith("--") and "=" not in words[-1]:
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def _suggestion(name: str, known: Collection[str], prefix: str = "") -> str:
    close = difflib.get_close_matches({"lr": "learning_rate"}.get(name, name), known, n=1, cutoff=0.55)
    return f" Did you mean {prefix}{close[0]}?" if close else " --help lists them all."


def _truth(text: str) -> bool:
    if text.lower() not in TRUTH:
        raise argparse.ArgumentTypeError(f"expected 0 or 1, not {text!r}")
    return TRUTH[text.lower()]
