"""`kindling fetch` downloads a model from the Hub ahead of its use, and notes it for the web page to list."""

import logging
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from ...base.errors import UserError
from ...base.settings import Settings, setting
from ...formats.hub import is_hub_model, without_site
from ...formats.lookup import PUBLIC_MODEL, open_model

log = logging.getLogger(__name__)

FETCHED = ".fetched"  # This folder has an empty file for each model. The weights are in Hugging Face's own cache.


@dataclass(frozen=True, kw_only=True)
class FetchSettings(Settings):
    model: str = setting(PUBLIC_MODEL, "the model's Hub id", positional=True)
    save_dir: str = setting("out", "the folder whose web page lists the model")


def fetch(settings: FetchSettings) -> None:
    root, name = Path(settings.save_dir).expanduser(), require_hub_id(settings.model)
    saved = open_model(name, root).require("text")
    marker = fetched_marker(root, name)
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()
    log.info(f"Fetched {name}: {saved.config}")


def require_hub_id(name: str) -> str:
    """Return the Hub id that was given, or that a page's address has."""
    if not is_hub_model(name := without_site(name)):
        raise UserError(f"{name!r:.80} is not a Hub id. Give its owner and its name, as in {PUBLIC_MODEL}.")
    return name


def fetched_marker(root: Path, hub_id: str) -> Path:
    return root / FETCHED / quote(hub_id, safe="")


def fetched_models(root: Path) -> list[str]:
    """Return the Hub ids of the models that were fetched, newest first."""
    markers = sorted(root.glob(f"{FETCHED}/*"), key=lambda path: path.stat().st_mtime, reverse=True)
    return [name for name in (unquote(marker.name) for marker in markers) if is_hub_model(name)]
