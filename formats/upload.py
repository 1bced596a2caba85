"""Upload an export to the Hugging Face Hub, in one commit, so that a repository never holds half of a model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from ..base.errors import UserError
from .hub import refusal

# With these left over from an earlier model, a repository would load as that model, or as a mixture of the two.
FOLDER_PATTERNS = (
    "model*.safetensors*",
    "adapter_*",
    "base_model.json",
    "*config.json",
    "tokenizer.*",
    "chat_template.*",
)
NOTES = ("README.md", "Modelfile")  # Without --overwrite, a repository keeps those that it has.


@dataclass(frozen=True)
class Repository:
    name: str
    private: bool
    overwrite: bool
    replaces: Sequence[str]  # Patterns for the files that the upload takes the place of.

    def check(self) -> None:
        """Raise `UserError` if the upload could not succeed. This changes nothing on the Hub."""
        owner, slash, _ = self.name.partition("/")
        try:
            validate_repo_id(self.name if slash else "")
        except ValueError:
            raise UserError(
                f"--push_to_hub {self.name!r} is not a repository's name. "
                "Give owner/name, in letters, digits and single - _ . between them."
            ) from None
        if not huggingface_hub.get_token():
            raise UserError("--push_to_hub needs a Hugging Face token that may write. Run: hf auth login")
        with self._explaining_failures():
            account = HfApi().whoami()
            role = account.get("auth", {}).get("accessToken", {}).get("role")
            if role == "read":
                raise UserError(
                    "Your Hugging Face token may only read. Make one that may write, and run: hf auth login"
                )
            # A fine-grained token may hide the user's organizations, so for one only the upload itself can tell.
            owners = [account["name"], *(organization["name"] for organization in account.get("orgs", []))]
            if owner.lower() not in map(str.lower, owners) and role != "fineGrained":
                raise UserError(f"You cannot write to {self.name}. Choose one of these owners: {', '.join(owners)}.")
            self._checked_files()

    def upload(self, paths: Sequence[Path]) -> str:
        """Create the repository if need be, commit the files, and return its address."""
        files = {path.name: path for path in paths}
        with self._explaining_failures():
            address = HfApi().create_repo(self.name, private=self.private, exist_ok=True)
            present = self._checked_files()  # Someone may have made the repository while the export ran.
            kept = () if self.overwrite else present.intersection(NOTES)
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationDelete(name) for name in sorted(self._replaced(present) - files.keys())),
                *(CommitOperationAdd(name, path) for name, path in files.items() if name not in kept),
            ]
            HfApi().create_commit(self.name, operations, commit_message="Upload with Kindling")
        return str(address)

    def _checked_files(self) -> set[str]:
        """Return the repository's files, if it exists. Raise `UserError` if the upload should not go into it."""
        try:
            info = HfApi().model_info(self.name)
        except errors.RepositoryNotFoundError:
            return set()
        if self.private and not info.private:
            raise UserError(
                f"{self.name} exists and is public. To publish there, add --private 0. Or choose a new name."
            )
        if info.private and not self.private:
            raise UserError(
                f"{self.name} exists and is private. Leave --private out, or make it public in its settings."
            )
        present = {sibling.rfilename for sibling in info.siblings or ()}
        if not self.overwrite and (taken := min(self._replaced(present), default=None)):
            raise UserError(f"{self.name} already has {taken}. Choose another name, or replace it with --overwrite.")
        return present

    def _replaced(self, present: set[str]) -> set[str]:
        return {name for name in present if "/" not in name and any(fnmatch(name, each) for each in self.replaces)}

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        huggingface_hub.logging.set_verbosity_error()
        try:
            yield
        except UserError:
            raise
        except errors.HfHubHTTPError as error:
            raise refusal(self.name, error.response.status_code) from None
        except Exception as error:  # The library's HTTP client, and with it the type, depends on its release.
            raise UserError(f"The connection to Hugging Face failed ({type(error).__name__}: {error}).") from error
