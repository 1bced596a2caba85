"""Download from the Hugging Face Hub into its usual cache. Files that are already cached work offline."""

import logging
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..base.errors import UserError

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 2
TIMEOUT_SECONDS = 20
# The address of a model's page, or of one of its GGUF files, as a browser shows it.
PAGE_ADDRESS = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)"
    r"(?:/(?:tree|blob|resolve)/main(/[^?#]+\.gguf|(?=/?$)))?/?(?:[?#].*)?"
)


class NotOnHub(UserError):
    """The Hub has no repository of that name, or none that this user can see."""


def is_hub_id(name: str) -> bool:
    """Return whether `name` has the form owner/name. If `owner` is a local folder, it is a mistyped path instead."""
    owner = name.partition("/")[0]
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not Path(owner).is_dir()


def is_hub_model(name: str) -> bool:
    """Return whether `name` is a Hub id, or one of a repository's GGUF files as owner/name/file.gguf."""
    return is_hub_id(re.sub(r"^([^/]+/[^/]+)(/\w[\w.-]*)+\.gguf$", r"\1", name))


def without_site(name: str) -> str:
    """Return the Hub id in an address that was pasted from a browser. Any other name is returned as it is."""
    return "".join(parts.groups("")) if (parts := PAGE_ADDRESS.fullmatch(name)) else name


def gguf_files(name: str) -> list[str]:
    """Return a repository's GGUF files. It serves to explain a failure, so none is found if the Hub does not answer."""
    import huggingface_hub

    try:
        return [file for file in huggingface_hub.list_repo_files(name) if file.lower().endswith(".gguf")]
    except (OSError, huggingface_hub.errors.HTTPError):  # type: ignore[attr-defined]
        return []


def download(name: str, patterns: Sequence[str], revision: str | None = None, kind: str = "model") -> Path:
    """Download the files that match `patterns`, and return their folder. The folder's name is the commit hash."""
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedProgressBar(tqdm):
        """This bar appears only after a delay, so cached files draw none. Without a terminal, it logs plain lines."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options, delay=PROGRESS_SECONDS)  # type: ignore[no-untyped-call]
            # One bar counts files, and another the bytes on the network, of which the Hub states no total.
            self._logs = self.disable and options.get("unit") == "B" and "transfer" not in options.get("name", "")
            self._written = 0.0
            self._last_line_time = time.monotonic()

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            self._written += n or 0
            if self._logs and self.total and time.monotonic() - self._last_line_time >= PROGRESS_SECONDS:
                self._last_line_time = time.monotonic()
                log.info(f"{min(self._written / self.total, 1):4.0%}  Downloading {self.total / 1e6:,.0f} MB")

    huggingface_hub.logging.set_verbosity_error()  # Otherwise it asks for a token at every anonymous request.
    if _limit_time not in (hooks := huggingface_hub.get_session().event_hooks["request"]):
        hooks.append(_limit_time)
    try:
        folder = huggingface_hub.snapshot_download(
            name, repo_type=kind, revision=revision, allow_patterns=list(patterns), tqdm_class=DelayedProgressBar
        )
    except errors.GatedRepoError:
        raise UserError(
            f"{name} is gated. Accept its terms on its Hugging Face page, and wait if its owner must approve. "
            "Then log in to that account with: hf auth login"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise NotOnHub(
            f"Hugging Face has no {kind} {name}. Check the name; for a private one, run: hf auth login"
        ) from None
    except errors.HfHubHTTPError as error:
        raise refusal(name, error.response.status_code) from None
    except errors.LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, errors.HfHubHTTPError):  # The Hub did answer, and the cache had no copy.
            raise refusal(name, error.__cause__.response.status_code) from None
        raise UserError(
            f"{name} is not downloaded yet, and Hugging Face cannot be reached. Connect, or give a folder."
        ) from None
    except errors.HTTPError:  # type: ignore[attr-defined]  # This is the base error of the Hub's HTTP library.
        raise UserError(f"The download of {name} broke off. Check the connection, and try again.") from None
    return Path(folder)


def _limit_time(request: Any) -> None:
    """The library waits without end for a repository's list of files."""
    if request.method == "GET":
        limits = request.extensions["timeout"]
        request.extensions["timeout"] = {phase: seconds or TIMEOUT_SECONDS for phase, seconds in limits.items()}


def refusal(name: str, status: int) -> UserError:
    if status in (401, 403):
        remedy = "Your token, or a proxy, does not allow it. Check with: hf auth whoami"
    elif status == 402:
        remedy = "That means that payment is required: its owner's or your own quota is used up. Check the account."
    elif status == 429 or status >= 500:
        remedy = "It is busy or at fault, so try again later."
    else:
        remedy = "Check the name and the revision."
    return UserError(f"Hugging Face refused {name} with status {status}. {remedy}")
