"""Settings are frozen dataclasses whose fields carry their help text and their limits. Flags are made from them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self, TypeVar

from ..device.errors import UserError
from ..device.precision import DTYPES

T = TypeVar("T")


def setting(
    default: T,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    choices: Sequence[str] | None = None,
    alias: str | None = None,
    positional: bool = False,
) -> T:
    """A default of None means that the value is chosen automatically, or is not needed; the help says which."""
    limits = {"least": least, "above": above, "most": most, "choices": choices}
    return dataclasses.field(
        default=default, metadata={"help": help, "alias": alias, "positional": positional, **limits}
    )


def redefault(settings: type, name: str, default: T, alias: str | None = None) -> T:
    """A base class's setting with another default."""
    inherited = next(field for field in dataclasses.fields(settings) if field.name == name)
    return dataclasses.field(default=default, metadata=dict(inherited.metadata) | ({"alias": alias} if alias else {}))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    # The flags that were typed, which tells a value that equals its default from one that was left out.
    typed: frozenset[str] = dataclasses.field(default=frozenset(), repr=False, compare=False)

    @classmethod
    def fields(cls) -> list[dataclasses.Field[Any]]:
        return [field for field in dataclasses.fields(cls) if field.metadata]

    def given(self) -> dict[str, Any]:
        """The settings that the user chose."""
        chosen = (
            field for field in self.fields() if field.name in self.typed or getattr(self, field.name) != field.default
        )
        return {field.name: getattr(self, field.name) for field in chosen}

    def filled(self, **choices: Any) -> Self:
        """These settings, with `choices` for those that were left to be automatic."""
        return dataclasses.replace(
            self, **{name: value for name, value in choices.items() if getattr(self, name) is None}
        )

    def __post_init__(self) -> None:
        for field in self.fields():
            value = getattr(self, field.name)
            if value is not None and (rule := _broken_rule(value, **field.metadata)):
                raise UserError(f"--{field.name} must be {rule}, not {value!r}.")

    def part(self, kind: type[T], **changes: Any) -> T:
        """Settings of another class, with the values of the fields that the two share."""
        names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
        return kind(**{name: value for name, value in vars(self).items() if name in names} | changes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceSettings(Settings):
    device: str = setting(
        "auto", "cuda, mps, xpu or cpu, such as cuda:1; auto takes the first of these that is present"
    )
    dtype: str = setting("auto", "the type to compute in", choices=("auto", *DTYPES))


def _broken_rule(
    value: Any, least: float | None, above: float | None, most: float | None, choices: Sequence[str] | None, **_: object
) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if least is not None and value < least:
        return f"at least {least}"
    if above is not None and value <= above:
        return f"above {above}"
    if most is not None and value > most:
        return f"at most {most}"
    if choices is not None and value not in choices:
        return f"one of {', '.join(choices)}"
    return None
