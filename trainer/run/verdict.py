"""Say in plain words how a finished run went, and which command to try next. Both follow from its run.json."""

import math
from pathlib import Path
from typing import NamedTuple

from ...device.text import plural, quoted
from ...model.io.replacement import BEST
from ..monitoring.progress import METRIC_NAMES
from .best import Validation
from .record import Run

NOISE = 0.01  # A relative change in the validation metric that is too small to speak of.
FEW_EXAMPLES = 20


class Verdict(NamedTuple):
    is_warning: bool
    text: str


def verdict(run: Run, path: Path) -> Verdict:
    if "best" not in run:
        return Verdict(False, "Nothing was held out, so it is not known whether the model improved.")
    start, best, last = _validations(run)
    count, unit = run["held_out"]["count"], run["held_out"]["unit"]
    saved = last if run["saved_step"] == last.step else best
    if _is_worse(last, best, count):
        is_warning = run["saved_step"] == last.step or not _is_worse(start, best, count)
        sentences = [_describe_decline(run, start, best, last), _describe_other_model(run, path, best, last)]
    elif _is_worse(start, last, count):
        is_warning = False
        sentences = [f"The model improved: {_name(saved)} went from {_value(start)} to {_value(saved)}."]
        if not run["ended_early"] and _epochs(run) < 4:
            sentences.append("Training for longer would probably improve it further.")
    else:
        is_warning = True
        sentences = [
            f"The model did not improve: {_name(last)} went from {_value(start)} to {_value(last)}.",
            "Try more steps or a higher --learning_rate, and check the data with `kindling inspect`.",
        ]
    if run["ended_early"]:
        sentences.append(
            f"The run ended early, after {_epochs(run):.3g} epochs, because more training on this data would gain "
            "nothing. More data is what would help."
        )
    if count < FEW_EXAMPLES and unit != "passage":
        sentences.append(f"This rests on only {plural(count, unit)}, so it is a rough guide.")
    return Verdict(is_warning, " ".join(sentences))


def next_command(run: Run, path: Path) -> str:
    model = quoted(path)
    if run["stage"] == "reward":
        return f"kindling ppo --reward_model_path {model} --data_path YOUR_PROMPTS"
    if run["stage"] == "prm":
        return f"kindling eval --task math --samples 8 --prm {model}"
    if "exact_match" in run["after"]:
        return f"kindling eval --task match --load_from {model} --data_path YOUR_TEST_FILE"
    if run["lineage"]["chats"]:
        return f"kindling chat --load_from {model}"
    return (
        f'kindling chat --load_from {model} --prompt "Once upon a time", or to teach it to chat: '
        f"kindling sft --from_weight {model} --data_path YOUR_CHATS"
    )


def _validations(run: Run) -> list[Validation]:
    """Return the first, the best and the last validation. If no reply ever matched, the loss says more."""
    validations = [Validation(0, run["before"]), Validation(**run["best"]), Validation(**run["last"])]
    if "exact_match" in run["before"] and run["best"]["metrics"]["exact_match"] > 0:
        return validations
    return [
        Validation(step, {name: value for name, value in metrics.items() if name != "exact_match"})
        for step, metrics in validations
    ]


def _describe_decline(run: Run, start: Validation, best: Validation, last: Validation) -> str:
    where = "before training" if best.step == 0 else f"at step {best.step}"
    change = f"{_name(last)} was best {where}, at {_value(best)}, and ended at {_value(last)}"
    if "val_loss" not in last.metrics:
        return f"The policy got worse: {change}. Try a lower --learning_rate, or a KL penalty."
    position = run["position"]
    if position["recent_loss"] >= position["first_loss"]:
        return (
            f"Training was unstable: {change}, and the training loss did not fall either. Try a lower --learning_rate."
        )
    advice = "More data would help."
    if run["lineage"]["chats"]:
        advice = (
            "That is fine if it should learn these very answers by heart; otherwise use more data or fewer --epochs."
        )
    return f"The model is overfitting: {change}, while the training loss fell. {advice}"


def _describe_other_model(run: Run, path: Path, best: Validation, last: Validation) -> str:
    if run["saved_step"] == last.step:
        return f"The last weights were saved. For the best, use --load_from {quoted(path / BEST)}."
    checkpoint = path / "checkpoints" / f"step-{last.step:09d}"
    saved = "The starting weights" if best.step == 0 else f"The weights of step {best.step}"
    return f"{saved} were saved. For the last, use --load_from {quoted(checkpoint)}."


def _is_worse(one: Validation, other: Validation, count: int) -> bool:
    """Return whether `one` is worse by more than noise. For a share of `count` replies, that is its standard error."""
    noise = NOISE * max(abs(other.cost), 0.1)
    if other.deciding_metric == "exact_match":
        share = other.metrics["exact_match"]
        noise = max(NOISE, math.sqrt(share * (1 - share) / count))
    return one.cost - other.cost > noise


def _name(validation: Validation) -> str:
    return f"the validation {METRIC_NAMES.get(validation.deciding_metric, validation.deciding_metric)}"


def _value(validation: Validation) -> str:
    return f"{validation.metrics[validation.deciding_metric]:.3f}"


def _epochs(run: Run) -> float:
    return float(run["position"]["step"] * run["rows_per_step"] / run["data"]["rows"])
