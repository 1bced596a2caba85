"""Which libraries are installed, and those that only some settings need."""

import importlib
import platform
from importlib import metadata
from types import ModuleType

from .errors import UserError


def installed_version(package: str) -> str:
    return next((found.version for found in metadata.distributions(name=package)), "not installed")


def installed_versions() -> dict[str, str]:
    """Return the versions on which a run's result depends."""
    packages = ("kindling-lm", "torch", "tokenizers")
    return {"python": platform.python_version()} | {package: installed_version(package) for package in packages}


def import_extra(module: str, extra: str, needed_by: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f'{needed_by} needs {error.name}, which is not installed. Run: pip install "kindling-lm[{extra}]"'
        ) from None
