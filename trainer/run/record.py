"""What run.json records about a run."""

import platform
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from ...base.extras import installed_version
from ...base.settings import Settings
from ...device.precision import dtype_name
from ...formats.lineage import FORMAT_VERSION, Lineage
from ...model.language_model import LanguageModel
from ..data import TrainingData

Run = dict[str, Any]  # The contents of run.json.


class RecipeStep(NamedTuple):
    """What a recipe tells one of its runs."""

    provenance: dict[str, Any] | None = None  # All that the result depends on. It is stored in run.json.
    remade: frozenset[Path] = frozenset()  # The folders that later steps will train again.


NO_RECIPE = RecipeStep()


def describe_run(stage: str, settings: Settings, lineage: Lineage, recipe: RecipeStep) -> Run:
    """Return the keys that every run.json has, a tokenizer's too."""
    versions = {"python": platform.python_version()}
    for package in ("kindling-lm", "torch", "tokenizers"):
        versions[package] = installed_version(package)
    return {
        "format_version": FORMAT_VERSION,
        "stage": stage,
        "status": "training",
        "settings": settings.flat(),
        "versions": versions,
        **lineage.to_json(),
        **({"recipe": recipe.provenance} if recipe.provenance else {}),
    }


def describe_training(data: TrainingData, model: LanguageModel, rows_per_step: int, world_size: int) -> Run:
    """Return the keys that say what a model is trained on, and where."""
    runtime = model.runtime
    return {
        "data": asdict(data.size),
        "held_out": asdict(data.held_out_size),
        "tokenizer": model.tokenizer.fingerprint,
        "rows_per_step": rows_per_step,
        "device": {"device": str(runtime.device), "name": runtime.name, "dtype": dtype_name(runtime.dtype)},
        "ranks": world_size,
    }


def with_finished_stage(lineage: Lineage, run: Run, steps: int, tokens: int) -> Lineage:
    """Return the lineage of the weights that the run had after this many steps and tokens."""
    names = [path if path.startswith("hf://") else Path(path).name for path in run["settings"]["data_path"]]
    stage = {
        "stage": run["stage"],
        "data": names or ["Kindling's generated starter data"],
        "steps": steps,
        "tokens": tokens,
        "before": run["before"],
        "after": run["after"],
    }
    return replace(lineage, stages=[*lineage.stages, stage])
