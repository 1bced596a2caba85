"""The built-in tools, and the toolbox that runs a model's tool calls.

A tool's name, signature and docstring go into the prompt, so changing them changes what a trained model sees.
"""

import json
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from ..base.errors import UserError
from ..text.messages import ToolCall, ToolSchema
from .calculator import safe_math_eval
from .python_file import defined_functions
from .tool_signature import checked_arguments, tool_schema
from .units import convert_units

MAX_RESULT_CHARS = 2000


def calculate_math(expression: str) -> float:
    """Calculate a mathematical expression."""
    return safe_math_eval(expression)


def get_current_time(timezone: str | None = None) -> str:
    """Get the current date and time.

    Args:
        timezone: A name such as Europe/Paris; local time by default.
    """
    try:
        now = datetime.now(ZoneInfo(timezone)) if timezone else datetime.now().astimezone()
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"unknown time zone {timezone!r}; use a name such as Europe/Paris") from None
    return now.strftime("%A %Y-%m-%d %H:%M:%S %Z")


BUILT_IN_TOOLS: list[Callable[..., Any]] = [calculate_math, convert_units, get_current_time]


class Toolbox:
    """The tools that a model may call. Whatever a call does, the model gets a short text back and can continue."""

    def __init__(self, functions: Iterable[Callable[..., Any]] = (), declared: Iterable[ToolSchema] = ()) -> None:
        """`declared` tools are only offered. A client of the server runs those itself."""
        self._tools = {function.__name__: (function, tool_schema(function)) for function in functions}
        self.schemas = [schema for _, schema in self._tools.values()] + list(declared)

    @property
    def names(self) -> list[str]:
        return list(self._tools)

    @property
    def functions(self) -> list[Callable[..., Any]]:
        return [function for function, _ in self._tools.values()]

    def run(self, call: ToolCall | None) -> str:
        """Run a call, and return its result or an error message. `call` is None if it could not be parsed."""
        if call is None:
            return 'Error: a tool call must be valid JSON, as in {"name": ..., "arguments": {...}}'
        name = call["function"]["name"]
        if name not in self._tools:
            return f"Error: there is no tool {name[:50]!r}; the tools are {', '.join(self._tools)}"
        function, schema = self._tools[name]
        try:
            text = format_result(function(**checked_arguments(call["function"]["arguments"], schema)))
        except (Exception, SystemExit) as error:  # noqa: BLE001  A user's tool may raise anything.
            text = f"Error: {name} failed: {str(error) or type(error).__name__}"
        text = text.encode(errors="replace").decode()
        return text if len(text) <= MAX_RESULT_CHARS else f"{text[:MAX_RESULT_CHARS]}... (cut off)"


def format_result(result: object) -> str:
    """Return a tool's result as text. Floats get ten digits, so that 0.1 + 0.2 reads 0.3; integers keep all."""
    if isinstance(result, float):
        return f"{result:.0f}" if 1e10 <= abs(result) < 1e15 else f"{result + 0.0:.10g}"
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


def load_tools_file(path: Path) -> list[Callable[..., Any]]:
    """Return each function that a user's Python file defines, except those whose name starts with _."""
    defined = defined_functions(path, "--tools_file")
    if functions := [function for name, function in defined.items() if not name.startswith("_")]:
        return functions
    raise UserError(f"--tools_file {path} defines no function. Write each tool as a typed function with a docstring.")
