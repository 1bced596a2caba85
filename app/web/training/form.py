"""The Train tab's form as plain values, and the command line that it stands for."""

from dataclasses import dataclass
from pathlib import Path

from ....base.errors import UserError
from ....base.files import RUN_FILE
from ....formats.folder import read_config
from ....formats.lookup import is_gguf, locate_config
from ....trainer.run.folder import RunFolder
from ....trainer.settings import OutputSettings, TrainSettings
from ...commands.quickstart import QuickstartSettings, with_recipe
from ...jobs import find_job
from ..catalog import EXPORTS, UPLOADS, Catalog
from ..uploads import upload_path
from ..wording import LABELS
from .goals import MODEL_FLAGS, Goal, command_line
from .preview import inspect_settings, render_preview, render_seeds


@dataclass(frozen=True)
class Form:
    catalog: Catalog
    goal: Goal
    upload_id: str
    base: str
    name: str
    typed: dict[str, str]  # All other fields that are filled in, by flag.

    @property
    def data_flags(self) -> dict[str, str | Path]:
        has_data = self.upload_id or self.goal.needs_data
        return {**({"data_path": upload_path(self.catalog.root, self.upload_id)} if has_data else {}), **self.typed}

    @property
    def folder(self) -> Path:
        if not self.name:
            raise UserError("Give the new model a “Name”.")
        if self.name in (UPLOADS, EXPORTS):
            raise UserError(f"The page keeps its own files under {self.name}. Choose another “Name”.")
        return OutputSettings(save_dir=self.catalog.source.save_dir, save_weight=self.name).folder

    @property
    def is_taken(self) -> bool:
        return any(self.folder.glob("[!.]*"))

    def arguments(self) -> list[str]:
        goal, catalog = self.goal, self.catalog
        flags = {**goal.preset, **self.data_flags}
        if goal.recipe == "task" and "system" not in flags:
            raise UserError(f"Describe “{LABELS['system']}” in a sentence or two.")
        flags |= {"from_weight": catalog.reference(self.base)} if goal.has_base else {}
        flags |= {flag: catalog.reference(flags[flag]) for flag in MODEL_FLAGS if flag in flags}
        flags |= {name: value for name, value in catalog.shared_flags().items() if name not in flags}
        if goal.recipe and catalog.embedding_model:
            flags["embedding_model"] = catalog.embedding_model
        if (self.folder / RUN_FILE).exists() and goal.recipe:
            raise UserError(f"{self.name} is a model, and this goal needs a folder of its own. Choose another “Name”.")
        return command_line(
            goal.command, flags | ({"save_dir": self.folder} if goal.recipe else {"save_weight": self.name})
        )

    def preview(self) -> str:
        """Read the data as the goal would, and show it. Of a model on the Hub, only the tokenizer is downloaded."""
        goal, flags = self.goal, self.data_flags
        if not self.upload_id:
            return ""
        if goal.is_reviewed:
            described = {"system": "A job."} if goal.recipe == "task" else {}  # The user may describe it later.
            reading = {name: value for name, value in flags.items() if name != "teacher"}
            return render_seeds(goal.parse(command_line(goal.command, {**described, **reading, **goal.preset})))
        if goal.has_base:
            listed = self.catalog.models().get(self.base)
            is_whole = (listed and listed.folder) or is_gguf(self.base)
            flags["load_from" if is_whole else "tokenizer"] = self.catalog.reference(self.base)
        return render_preview(inspect_settings(flags), goal.label)

    def check(self) -> None:
        """Raise `UserError` for whatever would end the run before its first step, as far as that is quickly known."""
        settings = self.goal.parse(self.arguments())
        job = find_job(self.catalog.root, "train", self.goal.run_name(self.name))
        if job and job.is_alive:  # Submitting tells a second click from another command.
            return
        if self.is_taken and "overwrite" not in self.typed:
            raise UserError(f"{self.name} exists already. Choose another “Name”, or tick “{LABELS['overwrite']}”.")
        if isinstance(settings, TrainSettings):
            RunFolder(settings.output).check_replaceable()
        if isinstance(settings, QuickstartSettings):
            with_recipe(settings)
        named = [self.base] * self.goal.has_base + [self.typed[flag] for flag in MODEL_FLAGS if flag in self.typed]
        for name in set(named) - {*self.catalog.models(), self.catalog.teacher}:
            folder, hub_id = locate_config(self.catalog.reference(name), self.catalog.root)
            if (folder / "config.json").is_file():
                read_config(folder, hub_id)
        self.preview()
