"""Write a folder to share: the weights in one dtype, the tokenizer and a model card, but no checkpoints."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...base.files import read_json, write_json
from ..adapter_folder import write_adapter
from ..config import TASK_NAMES
from ..folder import write_config
from ..hub import is_hub_id
from ..run import Run
from ..saved_model import SavedModel
from ..weights import write_weights
from .defaults import exported_tokenizer

PIPELINE_TAGS = {"text": "text-generation", "reward": "text-classification", "steps": "token-classification"}


def write_folder(folder: Path, saved: SavedModel, name: str, dtype: torch.dtype, sampling: dict[str, Any]) -> None:
    """Write a transformers folder, or a PEFT folder if the model has an adapter that is not merged."""
    exported_tokenizer(saved).save(folder)
    (folder / "README.md").write_text(model_card(saved, name), encoding="utf-8", errors="replace")
    lineage = replace(saved.lineage, starter=False)  # A later run may replace a starter model without asking.
    Run("export", "finished", lineage).write(folder)
    if saved.adapter:
        matrices = {layer: (a.to(dtype), b.to(dtype)) for layer, (a, b) in saved.adapter.matrices.items()}
        adapter = replace(saved.adapter, matrices=matrices)
        write_adapter(folder, adapter, saved.fingerprinted_base(), saved.config, to_share=True)
    else:
        write_weights(folder, saved.config.to_checkpoint(saved.weights), dtype)
        write_config(folder, saved.config, saved.tokenizer, dtype)
    if saved.config.task == "text":
        _add_sampling(folder / "generation_config.json", sampling)


def _add_sampling(path: Path, sampling: dict[str, Any]) -> None:
    fields: dict[str, Any] = {"do_sample": bool(sampling["temperature"])}
    if sampling["temperature"]:  # transformers refuses to save these for a model that does not sample.
        fields |= {"temperature": sampling["temperature"], "top_k": sampling["top_k"], "top_p": sampling["top_p"]}
    write_json(path, (read_json(path) if path.is_file() else {}) | fields)


def model_card(saved: SavedModel, name: str) -> str:
    """Return a README.md for the Hub, with the model's origin and the results of each training stage."""
    origin = saved.lineage.origin
    lines = [
        "---",
        f"library_name: {'peft' if saved.adapter else 'transformers'}",
        f"pipeline_tag: {PIPELINE_TAGS[saved.config.task]}",
    ]
    if origin and is_hub_id(origin):
        lines.append(f"base_model: {origin}")
    lines += ["tags:", "- kindling", "---", ""]

    lines += [f"# {_code_span(name)}", "", f"{TASK_NAMES[saved.config.task].capitalize()} of {saved.config}."]
    if origin:
        lines.append(f"It started from {_code_span(origin)}, whose license applies.")
    else:
        lines.append("It was trained from scratch.")
    if saved.config.text_model_of:
        lines.append("Only the text model of that checkpoint was tuned. A merged model reads no images or sound.")
    if saved.lineage.system:
        lines += _system_section(saved.lineage.system)
    if saved.lineage.stages:
        lines += ["", "## Training", ""]
        lines += ["| stage | data | steps | tokens | held out, before -> after |", "|---|---|---|---|---|"]
        lines += [_stage_row(stage) for stage in saved.lineage.stages]
    lines += ["", "Each stage is measured on its own held-out data. A small model often states false things.", ""]
    return "\n".join(lines)


def _system_section(system: str) -> list[str]:
    """Return the card's lines on the system prompt. As a Python literal on one line, it cannot end the code block."""
    return [
        "",
        "## System prompt",
        "",
        "The chat template adds this system prompt to a conversation that has none:",
        "",
        "```python",
        f"# {system!r}",
        'messages = [{"role": "user", "content": "YOUR TEXT"}]',
        'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")',
        "```",
    ]


def _stage_row(stage: dict[str, Any]) -> str:
    metrics = ", ".join(f"{name} {stage['before'][name]:.3f} -> {after:.3f}" for name, after in stage["after"].items())
    data = ", ".join(map(_code_span, stage["data"]))
    return f"| {stage['stage']} | {data} | {stage['steps']:,} | {stage['tokens']:,} | {metrics or 'not measured'} |"


def _code_span(text: str) -> str:
    """Return a file name as Markdown code, without the characters that would end the span or its table cell."""
    return "`" + re.sub(r"[`|\r\n]", " ", text) + "`"
