"""Parse a recipe file into steps. A wrong setting anywhere in the file is reported before the first step runs."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...base.errors import UserError
from ...dataset.files.file_types import is_table
from ...eval.client import is_url
from ...trainer.algorithm import Stage
from ..cli.commands import find_command
from ..cli.values import check_values, read_toml

log = logging.getLogger(__name__)

BUILT_IN_RECIPES = sorted(path.stem for path in Path(__file__).parent.glob("*.toml"))
FORBIDDEN_COMMANDS = ("quickstart", "web", "serve")
# A step with its own data_path inherits none of these.
DATA_SETTINGS = {"data_path", "columns", "split", "sheet", "encoding", "calculator_calls"}
# A step that does not train inherits only these.
GENERAL_SETTINGS = {"save_dir", "device", "dtype", "overwrite"}
# In a step's own values, this stands for the recipe's setting of that name.
PLACEHOLDER = re.compile(r"\{(save_dir|data_path|from_weight|test_path)\}")


class Step(NamedTuple):
    name: str
    command: str
    settings: Any

    @property
    def action(self) -> Any:
        """Return the command's function, or its Stage if it trains a model."""
        return find_command(self.command)[1]

    @property
    def output(self) -> Path | None:
        """Return the file or folder that the step writes, or None if it only evaluates or prints."""
        if self.command == "export":
            return Path(self.settings.target(self.settings.quant or "q8_0"))
        if self.command == "synthesize":
            return Path(self.settings.files[0])
        return self.settings.output.folder if self.trains else None

    @property
    def trains(self) -> bool:
        """Return whether the step writes a run's folder, with a model or a tokenizer in it."""
        return "save_weight" in self.settings.flags()


class Recipe(NamedTuple):
    path: Path
    shared: dict[str, Any]  # The settings above the first table.
    tables: dict[str, dict[str, Any]]  # The settings of each step, by name.


def read_recipe(name: str) -> Recipe:
    """Read a recipe, given its path or the name of a built-in one."""
    path = Path(name).expanduser()
    if not path.is_file():
        if name not in BUILT_IN_RECIPES:
            choices = ", ".join(BUILT_IN_RECIPES)
            raise UserError(f"There is no recipe {name}. Name a TOML file, or one of these: {choices}.")
        path = Path(__file__).with_name(f"{name}.toml")
    values = read_toml(path)
    tables = {key: value for key, value in values.items() if isinstance(value, dict)}
    shared = {key: value for key, value in values.items() if key not in tables}
    return Recipe(path, shared, tables)


def make_steps(recipe: Recipe, shared: Mapping[str, Any], flags: Mapping[str, Any]) -> list[Step]:
    """Build the recipe's steps. A step's own setting overrides a shared one, and a command-line flag overrides both.

    `from_weight` is the model that the recipe starts from, so only the first step that trains one inherits it.
    """
    steps = []
    shared, flags = dict(shared), dict(flags)
    unused = {*shared, *flags} - {"minutes", "overwrite"}
    placeholders = {"save_dir": "out", **shared, **flags}
    for name, table in recipe.tables.items():
        if "{test_path}" in table.values() and not placeholders.get("test_path"):
            continue
        try:
            step, used = _make_step(name, _fill_in(table, placeholders), shared, flags)
        except UserError as error:
            raise UserError(f"{recipe.path}: in [{name}], {str(error).removeprefix(': ')}") from None
        steps.append(step)
        unused -= used | set(PLACEHOLDER.findall(str(table)))
        if "from_weight" in used:
            shared.pop("from_weight", None)
            flags.pop("from_weight", None)
    if unused:
        raise UserError(f"No step of {recipe.path} would use {min(unused)}. Leave it out.")
    minutes = flags.get("minutes", shared.get("minutes"))
    return _rescale_minutes(steps, minutes) if minutes else steps


def _fill_in(table: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a step's table with its placeholders replaced. "{data_path}" stands alone, as it may be several paths."""

    def filled(item: Any) -> Any:
        if isinstance(item, list):
            return [path for each in map(filled, item) for path in (each if isinstance(each, list) else [each])]
        if not isinstance(item, str):
            return item
        if missing := set(PLACEHOLDER.findall(item)) - values.keys():
            raise UserError(f"{{{min(missing)}}} has no value. Give it above the first table, or as a flag.")
        if item in ("{data_path}", "{test_path}"):
            return list(values[item[1:-1]])
        return PLACEHOLDER.sub(lambda match: str(values[match[1]]), item)

    return {key: filled(item) for key, item in table.items()}


def _make_step(
    name: str, table: dict[str, Any], shared: Mapping[str, Any], flags: Mapping[str, Any]
) -> tuple[Step, set[str]]:
    """Return the step, and the names of the inheritable settings that it uses."""
    command = str(table.pop("command", name))
    settings_class, _ = find_command(command)
    if command in FORBIDDEN_COMMANDS or (command == "chat" and "prompt" not in table):
        raise UserError(f"{command} would never end, so it cannot be a step. Remove it, or give chat a prompt.")
    own = check_values(settings_class, table, "")
    if "from_resume" in own:
        raise UserError("from_resume is not needed: a recipe resumes by itself. Leave it out.")

    inheritable = settings_class.flags().keys() - {"minutes"}
    trains = "save_weight" in inheritable
    if "data_path" in own:
        inheritable -= DATA_SETTINGS
    if command in ("tokenizer", "pretrain"):
        inheritable -= {"system"}
    if command == "eval" and "output" not in own:
        inheritable -= {"overwrite"}
    if own.get("held_out") and "data_path" not in own:  # It has to find the same split as the steps that train.
        inheritable &= GENERAL_SETTINGS | DATA_SETTINGS | {"skip_bad_rows"}
    elif command == "synthesize":
        for_rows = {*DATA_SETTINGS, "skip_bad_rows", "system", "decline", "labels"}
        reads_rows = own.get("write") in ("rewordings", "examples")
        inheritable &= (
            GENERAL_SETTINGS | {"data_path", "teacher", "seed", "embedding_model"} | (for_rows if reads_rows else set())
        )
        if is_url(str({**shared, **own, **flags}.get("teacher"))):
            inheritable -= {"device", "dtype"}
    elif command == "eval" and (own.get("documents") or any(map(is_table, own.get("load_from", ())))):
        inheritable &= GENERAL_SETTINGS | {"embedding_model", "decline"}
        if "columns" in (given := {**shared, **flags}) and set(own.get("load_from", ())) & set(
            given.get("data_path", ())
        ):
            log.warning(f"A search takes no --columns, so [{name}] scores the model alone. Rename them to compare.")
            own["load_from"] = tuple(each for each in own["load_from"] if each not in given["data_path"])
            inheritable -= {"embedding_model", "decline"}
    elif not trains:
        inheritable &= GENERAL_SETTINGS
    elif name != command:
        own = {"save_weight": name} | own
    merged = {key: value for key, value in {**shared, **own, **flags}.items() if key in inheritable}
    settings = settings_class.from_flat(own | merged)

    if command in ("eval", "export", "synthesize"):
        settings.check_flags()
    if command == "export" and settings.as_folder and not settings.quant:
        # The folder's name includes the precision, so that has to be known in advance. f32 keeps the trained weights.
        settings = settings.updated(quant="f32")
    return Step(name, command, settings), set(merged)


def _rescale_minutes(steps: list[Step], total_minutes: float) -> list[Step]:
    """Scale the time limits of the steps that train or synthesize, so that they add up to `total_minutes`.

    If no step has a limit, they get equal shares.
    """
    timed = (step for step in steps if isinstance(step.action, Stage) or step.command == "synthesize")
    minutes = {step.name: step.settings.flat()["minutes"] for step in timed}
    if minutes and not any(minutes.values()):
        minutes = dict.fromkeys(minutes, 1)
    if not minutes or not all(minutes.values()):
        raise UserError(
            "--minutes rescales a recipe's time limits, so each training step must have its minutes, or none."
        )
    scale = total_minutes / sum(minutes.values())
    return [
        step._replace(settings=step.settings.updated(minutes=scale * minutes[step.name]))
        if step.name in minutes
        else step
        for step in steps
    ]
