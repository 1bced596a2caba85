"""Load what a user's own Python file has, such as tools, rewards or an environment."""

import difflib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType
from typing import Any

from ..base.errors import UserError


def defined_functions(path: Path, flag: str) -> dict[str, Callable[..., Any]]:
    """Return the functions that the file defines, by name. `flag` is named in error messages."""
    module = _run(path, flag)
    functions = {name: value for name, value in vars(module).items() if inspect.isfunction(value)}
    return {name: function for name, function in functions.items() if function.__module__ == module.__name__}


def load_callable(spec: str, flag: str, built_in: Collection[str]) -> Callable[..., Any]:
    """Return what `FILE.py:NAME` names, which the file may also have imported. The flag also takes `built_in`."""
    path, _, name = spec.rpartition(":")
    if not path.endswith(".py"):
        hint = "".join(f" Did you mean {word}?" for word in difflib.get_close_matches(spec, built_in, n=1))
        raise UserError(f"Unknown {flag} {spec}.{hint} Choose from {', '.join(built_in)} and FILE.py:NAME.")
    found = {key: value for key, value in vars(_run(Path(path).expanduser(), flag)).items() if callable(value)}
    if name not in found:
        raise UserError(f"{path} has no function or class {name}. It has: {', '.join(found) or 'none'}.")
    function: Callable[..., Any] = found[name]
    return function


def _run(path: Path, flag: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"kindling_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"{flag} {path} is not a Python file. Check the path.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"{flag} {path} failed to load: {type(error).__name__}: {error}") from error
    return module
