"""Downloads from the Hugging Face Hub, into its usual cache. What is already there works without a network."""

import re
from collections.abc import Sequence
from functools import partialmethod
from pathlib import Path

from ..device.errors import UserError


class NotOnHub(UserError):
    pass


def is_hub_id(name: str) -> bool:
    """owner/name, unless `owner` is a folder here: then it is a mistyped path."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not Path(name.partition("/")[0]).is_dir()


def download(name: str, patterns: Sequence[str], revision: str | None = None, kind: str = "model") -> Path:
    """The folder that holds the repository's files that match. It is named for the commit."""
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """None is drawn for files that are already here."""

        __init__ = partialmethod(tqdm.__init__, delay=2)

    huggingface_hub.logging.set_verbosity_error()  # It asks for a token at every anonymous request.
    try:
        folder = huggingface_hub.snapshot_download(
            name, repo_type=kind, revision=revision, allow_patterns=list(patterns), tqdm_class=LateBar
        )
    except errors.GatedRepoError:
        raise UserError(
            f"{name} is gated. Accept its terms on its Hugging Face page, then run: hf auth login"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise NotOnHub(
            f"Hugging Face has no {kind} {name}. Check the name; for a private one, run: hf auth login"
        ) from None
    except errors.HfHubHTTPError as error:
        raise UserError(
            f"Hugging Face refused {name} with status {error.response.status_code}. Check the name, or try later."
        ) from None
    except errors.LocalEntryNotFoundError:
        raise UserError(
            f"{name} is not downloaded yet, and Hugging Face cannot be reached. Connect, or give a folder."
        ) from None
    return Path(folder)
