"""Call a user's reward or environment: give it what its parameters ask for, and check what it returns."""

import asyncio
import inspect
import logging
import math
from collections.abc import Callable, Collection
from copy import deepcopy
from typing import Any

from ...base.errors import UserError
from ...dataset.layouts.fields import normalize_name

log = logging.getLogger(__name__)


class EpisodeFailed(UserError):
    """An environment or a reward failed in an episode."""

    def __init__(self, problem: str, episode: object) -> None:
        text = str(episode)
        super().__init__(f"{problem}\nThe episode: {text if len(text) <= 1000 else f'{text[:500]} ... {text[-500:]}'}")


class Parameters:
    """A parameter names a built-in value or a column of the data, and `**kwargs` gets all of both."""

    def __init__(
        self, function: Callable[..., Any], what: str, built_in: Collection[str], columns: Collection[str]
    ) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        by_name = {normalize_name(column): column for column in columns} | {column: column for column in columns}
        self._sources: dict[str, str | None] = {}  # Each argument's column, or None if it is built in.
        if any(each.kind is each.VAR_KEYWORD for each in parameters):
            self._sources = dict.fromkeys(built_in) | {column: column for column in columns}
        for each in named:
            if each.name in built_in or each.name in by_name:
                self._sources[each.name] = None if each.name in built_in else by_name[each.name]
            elif each.default is each.empty:
                choices = ", ".join(dict.fromkeys([*built_in, *columns]))
                raise UserError(
                    f"{what} asks for {each.name}, and the data has no such column. It can have: {choices}."
                )
            else:
                log.warning(
                    f"{what} gets its default of {each.default!r} for {each.name}: the data has no such column."
                )

    def arguments(self, built_in: Callable[[str], object], column: Callable[[str], object]) -> dict[str, object]:
        """Columns are copied, so that a function cannot change the data."""
        sources = self._sources.items()
        return {name: built_in(name) if source is None else deepcopy(column(source)) for name, source in sources}


def call(what: str, episode: object, function: Callable[[], Any]) -> Any:
    """Return the result of a user's function, which may be asynchronous."""
    try:
        result = function()
        return asyncio.run(result) if inspect.iscoroutine(result) else result
    except (Exception, SystemExit) as error:  # A user's function may raise anything.
        raise EpisodeFailed(f"{what} raised {type(error).__name__}: {error}", episode) from error


def to_number(what: str, episode: object, value: object) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < 1e12:  # Written this way, NaN fails too.
        raise EpisodeFailed(f"{what} returned {value!r:.60}, which is not a usable number", episode)
    return number
