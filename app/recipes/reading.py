"""From a recipe's file to its steps. A mistake anywhere in it is found before the first step is run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ...device.errors import UserError
from ...trainer.algorithm import Stage
from ...trainer.settings import OutputSettings
from ..commands import find_command
from ..export import ExportSettings
from ..values import check_values, read_toml

SHIPPED = sorted(path.stem for path in Path(__file__).parent.glob("*.toml"))
NOT_STEPS = ("quickstart", "web", "serve")
# A step that names its own data takes none of these from the top of the recipe.
ABOUT_DATA = ("data_path", "columns", "encoding", "calculator_calls")


class Step(NamedTuple):
    name: str
    command: str
    settings: Any

    @property
    def action(self) -> Any:
        return find_command(self.command)[1]

    @property
    def result(self) -> Path | None:
        """None for a step that only measures or shows something."""
        if isinstance(self.settings, ExportSettings):
            return self.settings.target(self.settings.quant or "q8_0")
        return self.settings.folder if isinstance(self.settings, OutputSettings) else None


class Recipe(NamedTuple):
    path: Path
    shared: dict[str, Any]  # What stands before the first table.
    tables: dict[str, dict[str, Any]]


def read_recipe(name: str) -> Recipe:
    path = Path(name).expanduser()
    if not path.is_file():
        if name not in SHIPPED:
            raise UserError(f"There is no recipe {name}. Name a TOML file, or one of these: {', '.join(SHIPPED)}.")
        path = Path(__file__).with_name(f"{name}.toml")
    values = read_toml(path)
    tables = {key: value for key, value in values.items() if isinstance(value, dict)}
    return Recipe(path, {key: value for key, value in values.items() if key not in tables}, tables)


def make_steps(recipe: Recipe, shared: Mapping[str, Any], flags: Mapping[str, Any]) -> list[Step]:
    """A step's own setting outranks a `shared` one, and a flag outranks both."""
    steps, unused = [], {*shared, *flags} - {"minutes", "overwrite"}
    for name, table in recipe.tables.items():
        try:
            step, taken = _make_step(name, dict(table), shared, flags)
        except UserError as error:
            raise UserError(f"{recipe.path}: in [{name}], {str(error).removeprefix(': ')}") from None
        steps.append(step)
        unused -= taken
    if unused:
        raise UserError(f"No step of {recipe.path} would use {min(unused)}. Leave it out.")
    minutes = flags.get("minutes", shared.get("minutes"))
    return _within(steps, minutes) if minutes else steps


def _make_step(
    name: str, table: dict[str, Any], shared: Mapping[str, Any], flags: Mapping[str, Any]
) -> tuple[Step, set[str]]:
    """The step, and the names that it took from outside its table."""
    command = str(table.pop("command", name))
    kind, _ = find_command(command)
    if command in NOT_STEPS or (command == "chat" and "prompt" not in table):
        raise UserError(f"{command} would never end, so it cannot be a step. Take it out, or give chat a prompt.")
    own, names = check_values(kind, table, ""), {field.name for field in kind.fields()} - {"minutes"}
    if "from_resume" in own:
        raise UserError("from_resume is not needed: a recipe resumes by itself. Leave it out.")
    learns = "save_weight" in names
    if "data_path" in own:
        names -= set(ABOUT_DATA)
    if not learns:
        names &= {"save_dir", "device", "dtype", "overwrite"}
    elif name != command:
        own = {"save_weight": name} | own
    outer = {key: value for key, value in {**shared, **own, **flags}.items() if key in names}
    settings = kind(**own | outer, typed=frozenset(own | outer))
    if command in ("eval", "export"):
        settings.check_flags()
    if command == "export" and settings.as_folder:
        settings = settings.filled(quant="f32")  # As trained. It has to be known beforehand, for the folder's name.
    return Step(name, command, settings), set(outer)


def _within(steps: list[Step], minutes: float) -> list[Step]:
    """The time is shared out in the proportions that the recipe has."""
    own = {step.name: step.settings.minutes for step in steps if isinstance(step.action, Stage)}
    if not own or not all(own.values()):
        raise UserError("--minutes rescales a recipe's own times, so each training step must have its minutes.")
    scale = minutes / sum(own.values())
    return [
        step._replace(settings=replace(step.settings, minutes=scale * own[step.name])) if step.name in own else step
        for step in steps
    ]
