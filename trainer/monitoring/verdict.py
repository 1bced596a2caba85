"""Say in plain words how a finished run went, and which command to try next. Both follow from its run.json."""

from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ...base.wording import quoted
from ...eval.difference import Difference, Outcome, compare
from ...eval.trivial import BLIND
from ...formats.replacement import BEST
from ...text.messages import excerpt
from ..run.best import Validation
from ..run.record import Run
from .progress import METRIC_NAMES

MAX_NAMED = 10
OPENINGS = {
    "improved": "The model improved",
    "no_difference": "No difference was shown",
    "worse": "The model got worse",
}


class Verdict(NamedTuple):
    outcome: Outcome | Literal["not_measured"]
    is_warning: bool
    text: str
    figures: dict[str, Any] = {}


def verdict(run: Run, path: Path) -> Verdict:
    """Judge the saved weights. They improved only if they beat the starting ones, and every blind method too."""
    if not run["position"]["tokens"]:
        text = "There was no signal: the replies to each prompt all had the same reward, so nothing was learned."
        return Verdict(
            "no_difference", True, f"{text} Check --reward, or give prompts that the model sometimes solves."
        )
    recall, has_missed = _describe_recall(saved_validation(run).evidence)
    if "best" not in run:
        unknown = "How it answers other wordings" if recall else "Nothing was held out, so how good the model is"
        return Verdict("not_measured", has_missed, _joined(recall, f"{unknown} is not known. A --val_path would show."))
    saved = saved_validation(run)
    if "totals" not in run.get("evidence", {}).get("start", {}):
        return Verdict(
            "not_measured",
            False,
            f"The run has no scores by record, so it is not known whether this is more than noise: "
            f"{_describe_change(run, saved.deciding_metric, saved)}. `kindling eval` can compare it with its base.",
        )

    change = _compare(run, run["evidence"]["start"]["totals"], saved)
    trivial = {name: _compare(run, totals, saved) for name, totals in run["evidence"]["trivial"].items()}
    measure = run["evidence"]["measure"]
    count, unit = run["held_out"]["count"], run["held_out"]["unit"]
    # The blind method that the model has not beaten decides, if there is one.
    deciding = next((each for name, each in trivial.items() if name in BLIND and each.outcome != "improved"), change)
    outcome = change.outcome if change.outcome != "improved" or deciding is change else "no_difference"
    decline = _describe_decline(run, path)
    sentences = [
        f"{OPENINGS[outcome]}: {_describe_change(run, measure, saved)} ({change}).",
        _describe_trivial(trivial, saved.metrics[measure]),
        deciding.describe_shortage(count, unit) if outcome == "no_difference" else "",
        _describe_preferences(run, saved),
        recall,
        decline or _advice(run, outcome, deciding),
    ]
    if run["ended_early"]:
        sentences.append(
            f"The run ended early, after {_epochs(run):.3g} epochs, because more training on this data would gain "
            "nothing. More data is what would help."
        )
    figures = {"measure": measure, "before": run["before"][measure], "after": saved.metrics[measure]}
    figures |= {"difference": change.difference, "low": change.low, "high": change.high}
    figures["trivial"] = {name: saved.metrics[measure] - each.difference for name, each in trivial.items()}
    is_warning = outcome != "improved" or has_missed or bool(decline and saved.step == run["last"]["step"])
    return Verdict(outcome, is_warning, _joined(*sentences), figures)


def saved_validation(run: Run) -> Validation:
    """Return the validation of the weights that the run saved."""
    kept = "best" if run.get("last", {}).get("step", run["saved_step"]) != run["saved_step"] else "last"
    return Validation(**run[kept]) if kept in run else Validation(run["saved_step"], run["after"])


def describe_side_effects(run: Run) -> str:
    """Say how the replies to questions outside the task have changed, and show the two that changed most."""
    before = run.get("evidence", {}).get("start", {}).get("general_replies", {})
    after = saved_validation(run).evidence.get("general_replies")
    if not (before and after):
        return ""
    changed = [question for question in before if before[question] != after[question]]
    changed.sort(key=lambda question: SequenceMatcher(None, before[question], after[question]).ratio())
    lines = [f"Outside its task, {len(changed)} of {len(before)} replies to general questions changed."]
    for question in changed[:2]:
        lines += [f"  {question}", f"    before: {before[question]!r}", f"    after:  {after[question]!r}"]
    return "\n".join(lines)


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


def _compare(run: Run, totals: list[float], validation: Validation, was_chosen: bool = False) -> Difference:
    """Compare some weights with other results. The best of several validations is flattered by having been chosen."""
    evidence = run["evidence"]
    looks = max(1, run["position"]["validations"]) if was_chosen or run["settings"]["keep"] == "best" else 1
    count = run["held_out"]["count"]
    return compare(evidence["measure"], totals, validation.evidence["totals"], evidence["counts"], count, looks)


def _describe_change(run: Run, measure: str, saved: Validation) -> str:
    return f"{_name(measure)} went from {run['before'][measure]:.3f} to {saved.metrics[measure]:.3f}"


def _describe_trivial(trivial: dict[str, Difference], score: float) -> str:
    if not trivial:
        return ""
    scores = ", and ".join(f"{name} gets {score - each.difference:.3f}" for name, each in trivial.items())
    unbeaten = [name for name, each in trivial.items() if each.outcome != "improved"]
    shortfall = f" The model is not shown to be better than {' or '.join(unbeaten)}." if unbeaten else ""
    return f"With no model, {scores}.{shortfall}"


def _describe_preferences(run: Run, saved: Validation) -> str:
    before, after = (evidence.get("held_out_replies") for evidence in (run["evidence"]["start"], saved.evidence))
    if not (before and after):
        return ""
    changed = sum(one != other for one, other in zip(before, after, strict=True))
    return (
        "That measures how it ranks two given replies, and not whether its own are better. "
        f"Of those, {changed} of {len(before)} to held-out prompts changed in their first words."
    )


def _describe_recall(evidence: dict[str, Any]) -> tuple[str, bool]:
    """Return how many of the answers that it was to learn by heart the model gives back, and whether it misses any."""
    if "taught" not in evidence:
        return "", False
    taught, missed = evidence["taught"], evidence["missed"]
    text = f"The model gives back {taught - len(missed):,} of the {taught:,} answers that it was taught."
    if missed:
        more = f", and {len(missed) - MAX_NAMED:,} more" if len(missed) > MAX_NAMED else ""
        text += f" It does not for {', '.join(map(excerpt, missed[:MAX_NAMED]))}{more}. More --epochs would teach them."
    return text, bool(missed)


def _describe_decline(run: Run, path: Path) -> str:
    """Say why the last weights are worse than the best ones, if they are."""
    best, last = Validation(**run["best"]), Validation(**run["last"])
    if _compare(run, best.evidence["totals"], last, was_chosen=best.step > 0).outcome != "worse":
        return ""
    measure = run["evidence"]["measure"]
    where = "before training" if best.step == 0 else f"at step {best.step}"
    change = f"it was best {where}, at {best.metrics[measure]:.3f}, and ended at {last.metrics[measure]:.3f}"
    position = run["position"]
    if "val_loss" not in last.metrics:
        cause = f"The policy declined: {change}. Try a lower --learning_rate, or a KL penalty."
    elif position["recent_loss"] >= position["first_loss"]:
        cause = f"Training was unstable: {change}, and the training loss did not fall. Try a lower --learning_rate."
    else:
        advice = "More data or fewer --epochs would help."
        cause = f"The model is overfitting: {change}, while the training loss fell. {advice}"
    if run["saved_step"] == last.step:
        return f"{cause} The last weights were saved. For the best, use --load_from {quoted(path / BEST)}."
    checkpoint = path / "checkpoints" / f"step-{last.step:09d}"
    saved = "The starting weights" if best.step == 0 else f"The weights of step {best.step}"
    return f"{cause} {saved} were saved. For the last, use --load_from {quoted(checkpoint)}."


def _advice(run: Run, outcome: Outcome, deciding: Difference) -> str:
    if outcome == "improved":
        return "Training for longer may improve it further." if not run["ended_early"] and _epochs(run) < 4 else ""
    if deciding.records_needed:
        return "A --val_path or a larger --val_fraction gives more."
    return "Check the data with `kindling inspect`, and try more steps or another --learning_rate."


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _name(measure: str) -> str:
    return f"the validation {METRIC_NAMES.get(measure, measure)}"


def _epochs(run: Run) -> float:
    return float(run["position"]["step"] * run["rows_per_step"] / run["data"]["rows"])
