"""Libraries that only some settings need."""

import importlib
from types import ModuleType

from .errors import UserError


def import_extra(module: str, extra: str, needed_by: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f'{needed_by} needs {error.name}, which is not installed. Run: pip install "kindling-lm[{extra}]"'
        ) from None
