"""Download from the Hugging Face Hub into its usual cache. Files that are already cached work offline."""

import re
from collections.abc import Sequence
from functools import partialmethod
from pathlib import Path

from ...device.errors import UserError


class NotOnHub(UserError):
    """The Hub has no repository of that name, or none that this user can see."""


def is_hub_id(name: str) -> bool:
    """Return whether `name` has the form owner/name. If `owner` is a local folder, it is a mistyped path instead."""
    owner = name.partition("/")[0]
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not Path(owner).is_dir()


def download(name: str, patterns: Sequence[str], revision: str | None = None, kind: str = "model") -> Path:
    """Download the files that match `patterns`, and return their folder. The folder's name is the commit hash."""
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedProgressBar(tqdm):
        """This bar appears only after two seconds, so cached files do not draw one."""

        __init__ = partialmethod(tqdm.__init__, delay=2)

    huggingface_hub.logging.set_verbosity_error()  # Otherwise it asks for a token at every anonymous request.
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
    return Path(folder)


def refusal(name: str, status: int) -> UserError:
    if status in (401, 403):
        remedy = "Your token, or a proxy, does not allow it. Check with: hf auth whoami"
    elif status == 429 or status >= 500:
        remedy = "It is busy or at fault, so try again later."
    else:
        remedy = "Check the name and the revision."
    return UserError(f"Hugging Face refused {name} with status {status}. {remedy}")
