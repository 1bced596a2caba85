"""Set a score beside a trivial method's, beside other models', and beside the rows that its model was trained on."""

import logging
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from ...dataset.files.reader import Reader
from ...dataset.fingerprints import fingerprint
from ...dataset.records import Conversation, Problem
from ...dataset.settings import SplitSettings
from ...device.errors import UserError
from ...device.text import plural
from ...eval.comparing.difference import LOWER_IS_BETTER, Difference, compare
from ...eval.comparing.trained_on import read_trained_on
from ...eval.comparing.trivial import MAX_TRAINING_ROWS, Row
from ...eval.match import match_problem
from ...eval.remote import is_url
from ...eval.statistics import Score
from ...model.io.lineage import read_run
from .settings import EvalSettings

log = logging.getLogger(__name__)


def trained_on(settings: EvalSettings, name: str) -> np.ndarray | None:
    """Return the hashes of the prompts that a model was trained on, or None if it does not remember them."""
    return None if is_url(name) else read_trained_on(settings.source(name).open().path)


def training_data(settings: EvalSettings, name: str) -> SplitSettings | None:
    """Return the data settings of the run that saved a model, or None if no run on the user's data did."""
    run = None if is_url(name) else read_run(settings.source(name).open().path)
    if not run or not run.get("settings", {}).get("data_path"):
        return None
    stored: dict[str, Any] = {"data_version": 1}
    for key in SplitSettings.flags().keys() & run["settings"].keys():
        value = run["settings"][key]
        stored[key] = tuple(value) if isinstance(value, list) else value
    return SplitSettings(**stored)


def training_rows(settings: EvalSettings, name: str, test_hashes: list[int]) -> list[Row]:
    """Read the rows that a model was trained on, for the trivial methods. Return none if they cannot be had."""
    data = training_data(settings, name)
    if data is None:
        return []
    try:
        reader = Reader(data.files(), data, "sft", quiet=True)
        records = [record for record, *_ in islice(reader, 5 * MAX_TRAINING_ROWS) if isinstance(record, Conversation)]
    except UserError as error:
        log.info(f"The nearest training row is not scored, because {name}'s data cannot be read as answers: {error}")
        return []
    problems = [problem for problem in map(match_problem, records[:: 1 + len(records) // MAX_TRAINING_ROWS]) if problem]
    hashes = [fingerprint(problem).text_hash for problem in problems]
    known = trained_on(settings, name)
    were_trained = ~np.isin(hashes, test_hashes) if known is None else np.isin(hashes, known)
    return [as_row(problem) for problem, was_trained in zip(problems, were_trained, strict=True) if was_trained]


def as_row(problem: Problem) -> Row:
    return Row(problem.question, "\n".join(problem.answers))


def judge(
    settings: EvalSettings, name: str, earlier: Mapping[str, Score], score: Score
) -> tuple[dict[str, Any], list[str]]:
    """Return what --json adds to a model's score, and the same in sentences. `earlier` has the other models' scores."""
    fields: dict[str, Any] = {"baseline": None, "trained_on": None}
    sentences = []
    if score.trivial:
        sign = -1 if score.name in LOWER_IS_BETTER else 1
        method = max(score.trivial, key=lambda each: sign * sum(score.trivial[each]))
        difference = _compare(score, score.trivial[method])
        fields["baseline"] = {"name": method, "score": sum(score.trivial[method]) / (sum(score.counts) or score.n)}
        fields["baseline"] |= difference._asdict()
        sentences.append(f"With no model, {method} gets {fields['baseline']['score']:.3f}.")
        sentences.append(difference.describe(name, "that", score.name))

    known = trained_on(settings, name)
    if known is not None:
        is_new = ~np.isin(score.keys, known)
        count = fields["trained_on"] = int((~is_new).sum())
        if count:
            rest = score.where(is_new) if is_new.any() and score.totals else None
            fields["not_trained_on"] = rest and {key: getattr(rest, key) for key in ("n", "score", "low", "high")}
            on_rest = (
                f"On the other {rest.n:,}, {score.name} is {rest.score:.3f}." if rest else "Give rows that are new."
            )
            log.warning(f"{name} was trained on {count:,} of these {plural(len(is_new), 'row')}. {on_rest}")

    for other, first in islice(earlier.items(), 1):
        if score.totals and sorted(first.keys) == sorted(score.keys) and sum(first.counts) == sum(score.counts):
            totals = np.empty(score.n)  # Packing may have put the records in another order for each model.
            totals[np.argsort(score.keys, kind="stable")] = np.array(first.totals)[
                np.argsort(first.keys, kind="stable")
            ]
            difference = _compare(score, totals.tolist())
            fields["compared"] = {"model": other, **difference._asdict()}
            sentences += [difference.describe(name, other, score.name), difference.describe_shortage(score.n, "row")]
        else:
            sentences.append(f"{name} and {other} were not scored on the same records, so they are not compared.")
    return fields, list(filter(None, sentences))


def _compare(score: Score, totals: list[float]) -> Difference:
    """Compare the score with other results on its records. The copies of a record count as one."""
    group = np.unique(score.keys, return_inverse=True)[1]
    sums = (np.bincount(group, values) for values in (totals, score.totals, score.counts or [1] * score.n))
    first, second, counts = sums
    return compare(score.name, first, second, counts, score.n)
