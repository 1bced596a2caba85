"""Say in plain words how a finished run went. The verdict follows from its run.json alone."""

from collections.abc import Mapping
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..base.wording import plural, quoted
from ..formats.replacement import BEST
from ..formats.run import Evidence, Example, Run, Validation
from ..text.messages import excerpt
from .significance import LOWER_IS_BETTER, Difference, Outcome, compare
from .trivial import BLIND

MAX_NAMED = 10
METRIC_NAMES = {
    "val_loss": "loss",
    "val_bpb": "bits per byte",
    "auc": "AUC",
    "exact_match": "exact match",
    "macro_f1": "macro F1",
    "valid_json": "valid JSON",
    "field_f1": "field F1",
    "general_bpb": "bits per byte on general text",
}
HIGHER_IS_BETTER = dict.fromkeys(LOWER_IS_BETTER, False) | dict.fromkeys(
    ("accuracy", "margin", "auc", "reward", "exact_match", "macro_f1", "valid_json", "field_f1"), True
)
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
    if not run.position.tokens:
        text = "There was no signal: the replies to each prompt all had the same reward, so nothing was learned."
        return Verdict(
            "no_difference", True, f"{text} Check --reward, or give prompts that the model sometimes solves."
        )
    saved = run.saved
    recall, has_missed = _describe_recall(saved.evidence)
    kept, has_forgotten = _describe_earlier(run.baselines.get("start", {}), saved.evidence)
    has_missed = has_missed or has_forgotten
    if not (run.best and run.before):
        unknown = "How it answers other wordings" if recall else "Nothing was held out, so how good the model is"
        return Verdict(
            "not_measured", has_missed, _joined(recall, kept, f"{unknown} is not known. A --val_path would show.")
        )
    measure = run.baselines.get("measure", saved.deciding_metric)
    before, after = run.before[measure], saved.metrics[measure]
    went = f"the validation {metric_name(measure)} went from {before:.3f} to {after:.3f}"
    if not run.last or "totals" not in run.baselines.get("start", {}):
        text = f"The run has no scores by record, so it is not known whether this is more than noise: {went}."
        return Verdict("not_measured", False, f"{text} `kindling eval` can compare it with its base.")

    change = _compare(run, run.baselines["start"]["totals"], saved)
    trivial = {name: _compare(run, totals, saved) for name, totals in run.baselines["trivial"].items()}
    outcome, deciding = change.outcome, change
    if unbeaten := [each for name, each in trivial.items() if name in BLIND and each.outcome != "improved"]:
        deciding = unbeaten[0]
        if outcome == "improved":
            outcome = "no_difference"
    decline = _describe_decline(run, run.best, run.last, path)
    sentences = [
        f"{OPENINGS[outcome]}: {went} ({change}).",
        _describe_trivial(trivial, after),
        deciding.describe_shortage(run.held_out.count, run.held_out.unit) if outcome == "no_difference" else "",
        _describe_preferences(run, saved),
        recall,
        kept,
        decline or _advice(run, outcome, deciding),
    ]
    if run.ended_early in ("patience", "data"):
        sentences.append(
            f"The run ended early, after {run.epochs:.3g} epochs, because more training on this data would gain "
            "nothing. More data is what would help."
        )
    figures: dict[str, Any] = {"measure": measure, "before": before, "after": after}
    figures |= {"difference": change.difference, "low": change.low, "high": change.high}
    figures["trivial"] = {name: after - each.difference for name, each in trivial.items()}
    is_warning = outcome != "improved" or has_missed or bool(decline and saved.step == run.last.step)
    return Verdict(outcome, is_warning, _joined(*sentences), figures)


def describe_side_effects(run: Run) -> str:
    """Say how the replies to questions outside the task have changed, and show the two that changed most."""
    before = run.baselines.get("start", {}).get("general_replies", {})
    after = run.saved.evidence.get("general_replies")
    if not (before and after):
        return ""
    changed = [question for question in before if before[question] != after[question]]
    changed.sort(key=lambda question: SequenceMatcher(None, before[question], after[question]).ratio())
    lines = [f"Outside its task, {len(changed)} of {len(before)} replies to general questions changed."]
    for question in changed[:2]:
        lines += [f"  {question}", f"    before: {before[question]!r}", f"    after:  {after[question]!r}"]
    return "\n".join(lines)


def before_and_after(run: Run) -> list[Example]:
    """Return the worst replies to held-out prompts, and then the replies to general questions."""
    before, saved = run.baselines.get("start", {}).get("general_replies", {}), run.saved.evidence
    general = saved.get("general_replies", {}).items()
    return saved.get("worst", []) + [
        Example(prompt=question, expected="", before=before[question], after=reply) for question, reply in general
    ]


def compare_runs(runs: Mapping[Path, Run]) -> list[str]:
    """Compare each run's saved model with the first one that was scored on the same records, in the same way."""
    firsts: dict[str, tuple[Path, Run]] = {}
    sentences = []
    for folder, run in runs.items():
        if run.saved_step is None or "measure" not in run.baselines:
            continue
        measure, counts, held_out = run.baselines["measure"], run.baselines["counts"], run.held_out
        first_folder, first = firsts.setdefault(repr((measure, run.baselines["records"], counts)), (folder, run))
        if first is not run:
            found = compare(
                measure, first.saved.evidence["totals"], run.saved.evidence["totals"], counts, held_out.count
            )
            sentence = found.describe(folder.resolve().name, first_folder.resolve().name, metric_name(measure))
            sentences.append(f"{sentence} {found.describe_shortage(held_out.count, held_out.unit)}")
    return sentences


def metric_name(key: str) -> str:
    return METRIC_NAMES.get(key, key)


def _compare(run: Run, totals: list[float], validation: Validation, was_chosen: bool = False) -> Difference:
    """Compare some weights with other results. The best of several validations is flattered by having been chosen."""
    looks = max(1, run.position.validations) if was_chosen or run.settings["keep"] == "best" else 1
    second = validation.evidence["totals"]
    return compare(run.baselines["measure"], totals, second, run.baselines["counts"], run.held_out.count, looks)


def _describe_trivial(trivial: dict[str, Difference], score: float) -> str:
    if not trivial:
        return ""
    scores = ", and ".join(f"{name} gets {score - each.difference:.3f}" for name, each in trivial.items())
    unbeaten = [name for name, each in trivial.items() if each.outcome != "improved"]
    shortfall = f" The model is not shown to be better than {' or '.join(unbeaten)}." if unbeaten else ""
    return f"With no model, {scores}.{shortfall}"


def _describe_preferences(run: Run, saved: Validation) -> str:
    before, after = (evidence.get("held_out_replies") for evidence in (run.baselines["start"], saved.evidence))
    if not (before and after and run.stage == "dpo"):
        return ""
    changed = sum(one != other for one, other in zip(before, after, strict=True))
    return (
        "That measures how it ranks two given replies, and not whether its own are better. "
        f"Of those, {changed} of {len(before)} to held-out prompts changed in their first words."
    )


def _describe_recall(evidence: Evidence) -> tuple[str, bool]:
    """Return how many of the answers that it was to learn by heart the model gives back, and whether it misses any."""
    if "taught" not in evidence:
        return "", False
    taught, missed = evidence["taught"]["rows"], evidence["taught"]["missed"]
    text = f"The model gives back {taught - len(missed):,} of the {taught:,} answers that it was taught."
    if missed:
        text += f" It does not for {_named(missed)}. More --epochs would teach them."
    return text, bool(missed)


def _describe_earlier(start: Evidence, saved: Evidence) -> tuple[str, bool]:
    """Return how well the model has kept what earlier stages taught it, and whether it has lost any answers."""
    if "earlier" not in start or "earlier" not in saved:
        return "", False
    before, after = start["earlier"], saved["earlier"]
    rows, known = before["rows"], before["rows"] - len(before["missed"])
    if 2 * known < rows:  # They were not learned word for word.
        went = f"from {before['loss']:.3f} to {after['loss']:.3f}"
        return f"On {plural(rows, 'row')} that earlier stages taught it, its loss went {went}.", False
    now = rows - len(after["missed"])
    text = f"Of {plural(rows, 'answer')} from earlier stages it gives back {now:,}, where it gave {known:,} before."
    if lost := [question for question in after["missed"] if question not in before["missed"]]:
        text += f" It has lost {_named(lost)}. A larger --replay would keep more."
    return text, bool(lost)


def _named(questions: list[str]) -> str:
    more = f", and {len(questions) - MAX_NAMED:,} more" if len(questions) > MAX_NAMED else ""
    return ", ".join(map(excerpt, questions[:MAX_NAMED])) + more


def _describe_decline(run: Run, best: Validation, last: Validation, path: Path) -> str:
    """Say why the last weights are worse than the best ones, if they are."""
    if _compare(run, best.evidence["totals"], last, was_chosen=best.step > 0).outcome != "worse":
        return ""
    measure = run.baselines["measure"]
    where = "before training" if best.step == 0 else f"at step {best.step}"
    change = f"it was best {where}, at {best.metrics[measure]:.3f}, and ended at {last.metrics[measure]:.3f}"
    if "val_loss" not in last.metrics:
        cause = f"The policy declined: {change}. Try a lower --learning_rate, or a KL penalty."
    elif (run.position.recent_loss or 0) >= (run.position.first_loss or 0):
        cause = f"Training was unstable: {change}, and the training loss did not fall. Try a lower --learning_rate."
    else:
        advice = "More data or fewer --epochs would help."
        cause = f"The model is overfitting: {change}, while the training loss fell. {advice}"
    if run.saved_step == last.step:
        return f"{cause} The last weights were saved. For the best, use --load_from {quoted(path / BEST)}."
    checkpoint = path / "checkpoints" / f"step-{last.step:09d}"
    saved = "The starting weights" if best.step == 0 else f"The weights of step {best.step}"
    return f"{cause} {saved} were saved. For the last, use --load_from {quoted(checkpoint)}."


def _advice(run: Run, outcome: Outcome, deciding: Difference) -> str:
    if outcome == "improved":
        return "Training for longer may improve it further." if not run.ended_early and run.epochs < 4 else ""
    if deciding.records_needed:
        return "A --val_path or a larger --val_fraction gives more."
    return "Check the data with `kindling inspect`, and try more steps or another --learning_rate."


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
