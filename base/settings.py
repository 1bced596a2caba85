"""Settings are frozen dataclasses whose fields carry their help text and their limits.

A command's settings are a few groups, such as `settings.data` and `settings.lora`, and some fields of its own. Users
see them flat: every field is one flag, recipe key and keyword argument, whichever group it is in.
"""

import dataclasses
import math
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Self, TypeVar

from .errors import UserError

T = TypeVar("T")
S = TypeVar("S", bound="Settings")


@dataclass(frozen=True)
class Limits:
    least: float | None = None
    above: float | None = None
    most: float | None = None
    choices: Sequence[str] | None = None

    def violated_by(self, value: Any) -> str | None:
        """Return what the value should have been, or None if it is allowed."""
        if isinstance(value, float) and not math.isfinite(value):
            return "a finite number"
        if self.least is not None and value < self.least:
            return f"at least {self.least}"
        if self.above is not None and value <= self.above:
            return f"above {self.above}"
        if self.most is not None and value > self.most:
            return f"at most {self.most}"
        if self.choices is not None and value not in self.choices:
            return f"one of {', '.join(self.choices)}"
        return None


@dataclass(frozen=True)
class Flag:
    """One setting, as the command line and the manual show it."""

    name: str
    type: type  # One of bool, int, float, str and tuple.
    default: Any
    help: str
    limits: Limits
    group: str  # The heading that it is listed under.
    positional: bool = False
    alias: str | None = None


def setting(
    default: T,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    choices: Sequence[str] | None = None,
    positional: bool = False,
) -> T:
    """Declare a setting. A default of None means that the value is chosen automatically, or is not needed."""
    metadata = {"help": help, "limits": Limits(least, above, most, choices), "positional": positional}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    TITLE: ClassVar[str] = "Options"
    ALIASES: ClassVar[Mapping[str, str]] = {}  # A second name for a setting, such as MiniMind's, by the first.

    # The names that the user gave. They tell a value that equals its default from one that was left out.
    explicit: frozenset[str] = dataclasses.field(default=frozenset(), repr=False, compare=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.metadata and value is not None and (expected := field.metadata["limits"].violated_by(value)):
                raise UserError(f"--{field.name} must be {expected}, not {value!r}.")

    @classmethod
    def flags(cls) -> dict[str, Flag]:
        """Return every setting by name, with those of the groups."""
        return dict(_flags(cls))  # type: ignore[arg-type]  # mypy takes the class for unhashable.

    @classmethod
    def implied_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults that differ because of other values, such as that of --beta under SimPO."""
        groups = _groups(cls).values()
        return {name: value for group in groups for name, value in group.implied_defaults(values).items()}

    @classmethod
    def from_flat(cls, values: Mapping[str, Any], explicit: Collection[str] | None = None) -> Self:
        """Build the settings from values by name. Unless `explicit` says which, the user is taken to have given all."""
        explicit = frozenset(values if explicit is None else explicit)
        arguments = {**cls.implied_defaults(values), **values}
        for name, default in _groups(cls).items():
            members = default.flags().keys()
            changes = {key: arguments.pop(key) for key in members if key in arguments}
            arguments[name] = default.from_flat(default.flat() | changes, explicit & members)
        return cls(**arguments, explicit=explicit)

    def flat(self) -> dict[str, Any]:
        """Return every setting's value by name. This is the form that run.json stores."""
        values: dict[str, Any] = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Settings):
                values |= value.flat()
            elif field.metadata:
                values[field.name] = value
        return values

    def changed(self) -> dict[str, Any]:
        """Return the values that differ from their defaults."""
        flags = self.flags()
        return {name: value for name, value in self.flat().items() if value != flags[name].default}

    def given(self) -> dict[str, Any]:
        """Return the values that the user chose, even where they equal their defaults."""
        values = self.flat()
        implied = self.implied_defaults(values).items()  # A resumed run would take these for a change.
        changed = {name for name in self.changed() if (name, values[name]) not in implied}
        return {name: value for name, value in values.items() if name in self.explicit or name in changed}

    def updated(self, **changes: Any) -> Self:
        """Return a copy with some values changed, in whichever groups they are."""
        return self.from_flat(self.flat() | changes, self.explicit)

    def convert(self, other: type[S], **changes: Any) -> S:
        """Return settings of another class, with the values of the settings that the two have in common."""
        names = other.flags().keys()
        common = {name: value for name, value in self.flat().items() if name in names}
        return other.from_flat(common | changes, self.explicit & names)


def _groups(settings: type[Settings]) -> dict[str, Settings]:
    """Return the default of each field that is a group of settings."""
    return {field.name: field.default for field in dataclasses.fields(settings) if isinstance(field.default, Settings)}


@cache
def _flags(settings: type[Settings]) -> dict[str, Flag]:
    hints = typing.get_type_hints(settings)
    flags = {}
    for field in dataclasses.fields(settings):
        if isinstance(field.default, Settings):
            for name, default in field.default.flat().items():
                flags[name] = replace(field.default.flags()[name], default=default)
        elif field.metadata:
            kind = plain_type(hints[field.name])
            flags[field.name] = Flag(field.name, kind, field.default, group=settings.TITLE, **field.metadata)
    for name, alias in settings.ALIASES.items():
        flags[name] = replace(flags[name], alias=alias)
    return flags


def plain_type(hint: Any) -> type:
    """Strip `| None` and type arguments from a type hint."""
    if isinstance(hint, types.UnionType):
        hint = typing.get_args(hint)[0]
    plain: type = typing.get_origin(hint) or hint
    return plain
