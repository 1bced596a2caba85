"""Save a finished run's model, and say how the run went."""

import logging
from pathlib import Path

from ...base.files import temporary_path
from ...base.wording import plural
from ...device.distributed.sharding import gather_to_main
from ...device.memory import peak_memory
from ...formats.lineage import read_run
from ...formats.replacement import BEST
from ...model.loading import save
from ..monitoring.progress import format_metrics
from ..monitoring.validation import Validator
from ..monitoring.verdict import describe_side_effects, next_command, verdict
from ..planning.memory import gigabytes
from .best import copy_best_weights
from .record import Run, with_finished_stage

log = logging.getLogger(__name__)


def save_model(validator: Validator) -> Run:
    """Save the weights that the plan keeps, and return the final run.json. Every rank must call this together."""
    model, state, run, best = validator.model, validator.state, validator.run, validator.best
    folder = validator.run_log.path
    weights = gather_to_main(model.backbone.state_dict(), validator.world)
    if not validator.world.is_main:
        return run
    save(model, folder, weights)
    run |= {"status": "finished", "position": state.to_json(), "peak_memory": peak_memory(model.runtime.device)}
    run |= {"ended_early": _why_it_ended_early(validator), "saved_step": state.step}
    saved_tokens = state.tokens
    last_is_best = best is not None and best.step == state.step
    if best:
        run.setdefault("last", {"step": state.step, "metrics": run["after"]})
        run["best"] = best._asdict()
    if best and validator.plan.keep == "best" and not last_is_best:
        copy_best_weights(folder)
        run |= {"after": best.metrics, "saved_step": best.step}
        saved_tokens = (read_run(folder / BEST) or run)["position"]["tokens"]
    run |= with_finished_stage(model.lineage, run, run["saved_step"], saved_tokens).to_json()
    if last_is_best and (folder / BEST).exists():
        with temporary_path(folder / BEST) as discarded:
            (folder / BEST).rename(discarded)
    judged = verdict(run, folder)
    run["verdict"] = {"outcome": judged.outcome, **judged.figures}
    validator.run_log.write(run)
    return run


def log_summary(run: Run, path: Path) -> None:
    position = run["position"]
    log.info(
        f"Saved {path}: {plural(position['step'], 'step')}, {plural(position['tokens'], 'token')} in "
        f"{position['seconds']:.0f} s ({position['tokens'] / position['seconds']:,.0f} tokens/s)"
    )
    if run["peak_memory"]:
        log.info(f"Peak memory: {gigabytes(run['peak_memory'])}; the estimate was {gigabytes(run['estimated_memory'])}")
    if run["after"]:
        held_out = plural(run["held_out"]["count"], run["held_out"]["unit"])
        log.info(f"Validation on {held_out}, before -> after: {format_metrics(run['after'], run['before'])}")
    if "general_bpb" in run["before"]:
        log.info(_describe_forgetting(run["before"]["general_bpb"], run["after"]["general_bpb"]))
    if side_effects := describe_side_effects(run):
        log.info(side_effects)
    judged = verdict(run, path)
    log.log(logging.WARNING if judged.is_warning else logging.INFO, judged.text)
    log.info(f"Next: {next_command(run, path)}")


def _describe_forgetting(before: float, after: float) -> str:
    change = f"{abs(after / before - 1):.1%} {'worse' if after > before else 'better'}"
    return f"On general English text, bits per byte went from {before:.3f} to {after:.3f}, which is {change}."


def _why_it_ended_early(validator: Validator) -> str | None:
    state, plan = validator.state, validator.plan
    if state.cooldown and state.step >= state.cooldown.end:
        return "patience"
    if plan.epochs_are_capped and state.step == plan.length.steps:
        return "data"
    return None
