"""The `kindling eval` command, which evaluates one or more models on one task."""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from ....base.errors import UserError
from ....dataset.starter import starter_eval_set
from ....eval.remote import is_url
from ....eval.statistics import Score
from ...cli.console import printable
from .comparison import judge
from .matching import MatchResult
from .replies_file import check_replies_path, write_replies
from .samples import show_samples
from .settings import REMOTE_TASKS, EvalSettings
from .tasks import TASKS

__all__ = ["EvalSettings", "evaluate"]

log = logging.getLogger(__name__)

DETAILS_TITLES = {"labels": "the commonest confusions", "json": "by field"}


def evaluate(settings: EvalSettings) -> None:
    settings.check_flags()
    for name in settings.load_from:  # Check every name first, so that a typo is reported before any long evaluation.
        if not is_url(name):
            settings.source(name).open()
        elif settings.task not in REMOTE_TASKS:
            raise UserError(f"Only --task {', '.join(REMOTE_TASKS)} can evaluate a model at a URL, such as {name}.")
        elif settings.lookup.quantize:
            raise UserError(f"--quantize cannot apply to a model at a URL, such as {name}. Give it to that server.")
    if settings.task is None:
        show_samples(settings)
        return
    task_name = settings.task
    task = TASKS[task_name]
    scores: dict[str, Score] = {}
    remarks = []
    output = None if settings.output is None else Path(settings.output).expanduser()
    if output:
        check_replies_path(output, [file.path for file in settings.data.files().found], settings.overwrite)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        if not settings.data.data_path:
            log.info("No --data_path: using generated starter data that was not trained on.")
            settings = settings.updated(data_path=(str(starter_eval_set(Path(temporary), task.starter_data)),))
        for name in settings.load_from:
            log.info(f"Evaluating {name}")
            score = task.measure(settings, name, Path(temporary))
            judged, sentences = judge(settings, name, scores, score)
            scores[name] = score
            remarks.append(" ".join(sentences))
            if settings.json:
                print(_json_line(task_name, name, score, judged), flush=True)
    matches = {name: score for name, score in scores.items() if isinstance(score, MatchResult)}
    if output:
        write_replies(output, [row for result in matches.values() for row in result.rows])
        log.info(f"Wrote the replies to {output}")
    if not settings.json:
        console = Console(markup=False, highlight=False, emoji=False, width=200)
        console.print(_table(scores))
        for remark in filter(None, remarks):
            log.info(remark)
        for name, result in matches.items():
            if (details := result.details_table()).row_count:
                console.print(f"\n{printable(name)}: {DETAILS_TITLES[result.kind]}", details, sep="\n")


def _json_line(task: str, model: str, score: Score, judged: dict[str, Any]) -> str:
    fields = {"n": score.n, "score": score.score, "low": score.low, "high": score.high, **judged}
    details = score.details() if isinstance(score, MatchResult) else {}
    return json.dumps({"task": task, "model": model, "measure": score.name, **fields, **score.extras, **details})


def _table(scores: dict[str, Score]) -> Table:
    """Return a table with one row for each model: the main metric, its interval, and the secondary metrics."""
    main_metric = next(iter(scores.values())).name
    extra_metrics = dict.fromkeys(name for score in scores.values() for name in score.extras if name != main_metric)
    table = Table("model", "n", main_metric, "95% interval", *extra_metrics, box=None, pad_edge=False)
    for model, score in scores.items():
        interval = "" if score.low is None else f"{score.low:.3f} to {score.high:.3f}"
        extras = [f"{score.extras[name]:.3f}" if name in score.extras else "" for name in extra_metrics]
        table.add_row(printable(model), f"{score.n:,}", f"{score.score:.3f}", interval, *extras)
    return table
