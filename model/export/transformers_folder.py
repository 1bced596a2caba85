"""A folder to share: the weights in one precision, the tokenizer and a model card. No checkpoints, no local paths."""

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ..adapter_folder import write_adapter
from ..config import TASK_NAMES
from ..folder import SavedModel, write_config
from ..hub import is_hub_id
from ..lineage import FORMAT_VERSION, RUN_FILE
from ..storage import write_json
from ..weights import write_weights

PIPELINES = {"text": "text-generation", "reward": "text-classification", "steps": "token-classification"}


def write_folder(folder: Path, saved: SavedModel, name: str, dtype: torch.dtype) -> None:
    """An adapter that has not been merged is written as PEFT's folder."""
    saved.tokenizer.save(folder)
    (folder / "README.md").write_text(model_card(saved, name), encoding="utf-8")
    lineage = asdict(replace(saved.lineage, starter=False))  # So that no later run replaces it unasked.
    run = {"format_version": FORMAT_VERSION, "stage": "export", "status": "finished", "lineage": lineage}
    write_json(folder / RUN_FILE, run)
    if saved.adapter:
        matrices = {layer: (a.to(dtype), b.to(dtype)) for layer, (a, b) in saved.adapter.matrices.items()}
        write_adapter(folder, replace(saved.adapter, matrices=matrices), saved.identified_base(), saved.config)
    else:
        write_weights(folder, saved.weights, dtype)
        write_config(folder, saved.config, saved.tokenizer, dtype)


def model_card(saved: SavedModel, name: str) -> str:
    origin, stages = saved.lineage.origin, saved.lineage.stages
    lines = [
        "---",
        f"library_name: {'peft' if saved.adapter else 'transformers'}",
        f"pipeline_tag: {PIPELINES[saved.config.task]}",
    ]
    lines += [f"base_model: {origin}"] if origin and is_hub_id(origin) else []
    lines += [
        "tags:",
        "- kindling",
        "---",
        "",
        f"# {_code(name)}",
        "",
        f"{TASK_NAMES[saved.config.task].capitalize()} of {saved.config}.",
    ]
    lines += [f"It started from {_code(origin)}, whose licence applies." if origin else "It was trained from scratch."]
    if stages:
        lines += [
            "",
            "## Training",
            "",
            "| stage | data | steps | tokens | held out, before -> after |",
            "|---" * 5 + "|",
        ]
        lines += [_stage_row(stage) for stage in stages]
    lines += ["", "Each stage's held-out data is its own. A small model states falsehoods fluently.", ""]
    return "\n".join(lines)


def _stage_row(stage: dict[str, Any]) -> str:
    before, after = stage["before"], stage["after"]
    measures = ", ".join(f"{name} {before[name]:.3f} -> {value:.3f}" for name, value in after.items())
    data = ", ".join(map(_code, stage["data"]))
    return f"| {stage['stage']} | {data} | {stage['steps']:,} | {stage['tokens']:,} | {measures or 'not measured'} |"


def _code(text: str) -> str:
    """A file's name may hold anything. In a code span, and without what would end one, it stays text."""
    return "`" + re.sub(r"[`|\r\n]", " ", text) + "`"
