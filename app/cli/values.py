"""Build settings from named values, such as a TOML file's or a Python caller's, and check their types."""

import difflib
import os
import tomllib
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf, TypeAdapter, ValidationError

from ...base.errors import UserError
from ...base.settings import S, Settings
from ...dataset.files.charsets import read_text
from .minimind_flags import MINIMIND_ADVICE


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Python counts True as a number, but a user does not mean one by it")
    return value


# Integral and Real admit NumPy's numbers. Text is never converted to a number.
Boolean = Annotated[InstanceOf[Integral], Field(ge=0, le=1), AfterValidator(bool)]
Integer = Annotated[InstanceOf[Integral], AfterValidator(_not_bool), AfterValidator(int)]
Number = Annotated[InstanceOf[Real], AfterValidator(_not_bool), AfterValidator(float)]
Text = Annotated[InstanceOf[str] | InstanceOf[os.PathLike[str]], AfterValidator(os.fspath)]
Texts = Annotated[
    tuple[Text, ...], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
]
# For each type of setting, its validator and its name in messages.
VALIDATORS: dict[type, tuple[TypeAdapter[Any], str]] = {
    bool: (TypeAdapter(Boolean), "true or false"),
    int: (TypeAdapter(Integer), "a whole number"),
    float: (TypeAdapter(Number), "a number"),
    str: (TypeAdapter(Text), "text in quotes"),
    tuple: (TypeAdapter(Texts), "text, or a list of texts"),
}


def from_values(settings: type[S], values: Mapping[str, Any], source: object) -> S:
    """Return settings that hold these values. `source` names their origin in error messages."""
    return settings.from_flat(check_values(settings, values, source))


def check_values(settings: type[Settings], values: Mapping[str, Any], source: object) -> dict[str, Any]:
    """Return the values with aliases resolved and types converted. None is dropped, so the default applies."""
    flags = settings.flags()
    aliases = {flag.alias: flag.name for flag in flags.values()}
    checked = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        name = aliases.get(name, name)
        if name not in flags:
            raise UserError(f"{source}: unknown setting {key}.{suggest_setting(name, flags)}")
        if value is None:
            continue
        validator, expected = VALIDATORS[flags[name].type]
        try:
            checked[name] = validator.validate_python(value)
        except ValidationError:
            raise UserError(f"{source}: {key} must be {expected}, not {value!r:.80}.") from None
    return checked


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None


def suggest_setting(name: str, known: Collection[str], prefix: str = "") -> str:
    """Return a sentence, with a leading space, that tells the user what to write in place of an unknown name."""
    if name in MINIMIND_ADVICE and ("load_from" in known or "from_weight" in known):
        return f" {MINIMIND_ADVICE[name]}"
    close = difflib.get_close_matches({"lr": "learning_rate"}.get(name, name), known, n=1, cutoff=0.55)
    return f" Did you mean {prefix}{close[0]}?" if close else " --help lists them all."
