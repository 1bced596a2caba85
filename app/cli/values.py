"""Build settings from named values, such as a TOML file's or a Python caller's, and check their types."""

import difflib
import os
import tomllib
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ...base.errors import UserError
from ...base.settings import S, Settings
from ...dataset.files.charsets import read_text

TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    tuple: "text, or a list of texts",
}

# This is the advice for a user who passes one of MiniMind's flags to a command that does not take it.
SHAPE = "A saved model records its own size, so leave it out. To choose among several .pth files, give the file name."
ROLLOUTS = "Rollouts are always sampled in this process, from the weights being trained, so leave it out."
SAMPLES = "A held-out episode is shown at each validation: use --val_interval, and `kindling report`."
REMOTE = "Give a served model as --load_from http://HOST/v1#NAME, with --task toolcall."
MINIMIND_ADVICE = {
    **dict.fromkeys(("hidden_size", "num_hidden_layers", "use_moe"), SHAPE),
    **dict.fromkeys(("teacher_hidden_size", "teacher_num_layers", "teacher_use_moe"), SHAPE),
    "student_hidden_size": "For a new student use --hidden_size; a saved one records its own size.",
    "student_num_layers": "For a new student use --num_hidden_layers; a saved one records its own size.",
    "student_use_moe": "For a new student use --use_moe; a saved one records its own size.",
    **dict.fromkeys(("rollout_engine", "sglang_base_url", "sglang_model_path", "sglang_shared_path"), ROLLOUTS),
    **dict.fromkeys(("debug_mode", "debug_interval"), SAMPLES),
    "debug_log_ratio": "`kindling doctor` checks that training and sampling agree; `clipped` is in metrics.jsonl.",
    "max_total_len": "Use --max_seq_len for the prompt, --max_gen_len for each reply, and --max_turns.",
    "max_seq_len": "The context is the model's own. Use --max_new_tokens, or --inference_rope_scaling to extend it.",
    "historys": "`kindling chat` keeps as much of the conversation as fits, and /reset clears it.",
    "show_speed": "`kindling web` shows the speed of each reply, and `kindling bench decode` measures it.",
    **dict.fromkeys(("backend", "api_base_url", "api_model"), REMOTE),
    "stream": "`kindling chat` always streams, and evaluation does not need to, so leave it out.",
}


def from_values(settings: type[S], values: Mapping[str, Any], source: object) -> S:
    """Return settings that hold these values. `source` names their origin in error messages."""
    return settings.from_flat(check_values(settings, values, source))


def check_values(settings: type[Settings], values: Mapping[str, Any], source: object) -> dict[str, Any]:
    """Return the values with aliases resolved and types converted. None is dropped, so the default applies."""
    flags = settings.flags()
    aliases = {flag.alias: flag.name for flag in flags.values()}
    checked = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        name = aliases.get(name, name)
        if name not in flags:
            raise UserError(f"{source}: unknown setting {key}.{suggest_setting(name, flags)}")
        if value is None:
            continue
        try:
            checked[name] = _convert(value, flags[name].type)
        except TypeError:
            raise UserError(f"{source}: {key} must be {TYPE_NAMES[flags[name].type]}, not {value!r:.80}.") from None
    return checked


def _convert(value: Any, kind: Any) -> Any:
    """Return the value as a setting's type, or raise `TypeError`. NumPy's numbers are numbers, and True is none."""
    if kind is tuple:
        return tuple(_convert(item, str) for item in (value if isinstance(value, list | tuple) else [value]))
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if kind is bool and isinstance(value, Integral) and value in (0, 1):
        return bool(value)
    if kind in (int, float) and isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool):
        return kind(value)
    raise TypeError(value)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None


def suggest_setting(name: str, known: Collection[str], prefix: str = "") -> str:
    """Return a sentence, with a leading space, that tells the user what to write in place of an unknown name."""
    if name in MINIMIND_ADVICE and ("load_from" in known or "from_weight" in known):
        return f" {MINIMIND_ADVICE[name]}"
    close = difflib.get_close_matches({"lr": "learning_rate"}.get(name, name), known, n=1, cutoff=0.55)
    return f" Did you mean {prefix}{close[0]}?" if close else " --help lists them all."
