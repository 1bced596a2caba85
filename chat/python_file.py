"""Load the functions in a user's own Python file, such as tools or rewards."""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..base.errors import UserError


def run_python_file(path: Path, flag: str) -> dict[str, Callable[..., Any]]:
    """Run the file, and return the functions that it defines, by name. `flag` is named in error messages."""
    spec = importlib.util.spec_from_file_location(f"kindling_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"{flag} {path} is not a Python file. Check the path.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"{flag} {path} failed to load: {type(error).__name__}: {error}") from error
    functions = {name: value for name, value in vars(module).items() if inspect.isfunction(value)}
    return {name: function for name, function in functions.items() if function.__module__ == spec.name}
