"""Set a score beside a trivial method's, beside other models', and beside the rows that its model was trained on."""

import logging
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ....base.errors import UserError
from ....base.wording import plural
from ....dataset.files.reader import Reader
from ....dataset.fingerprints import fingerprint
from ....dataset.records import Conversation, Problem
from ....dataset.settings import SplitSettings
from ....eval.comparing.difference import LOWER_IS_BETTER, Difference, compare
from ....eval.comparing.trained_on import read_trained_on
from ....eval.comparing.trivial import MAX_TRAINING_ROWS, Row
from ....eval.match import match_problem
from ....eval.remote import is_url
from ....eval.statistics import Score
from ....formats.lineage import read_run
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
    """Return what --json adds to a model's score, and the same in sentences. `earlier` has the other models' scores.

    Results are compared on the rows that no model in the comparison was trained on, if there are any.
    """
    is_new = _is_new(settings, name, score)
    fields: dict[str, Any] = {"baseline": None, "trained_on": None}
    sentences = []
    if trained_on(settings, name) is not None:
        fields["trained_on"] = int((~is_new).sum())
    if fields["trained_on"]:
        rest = score.where(is_new) if is_new.any() and score.totals else None
        fields["not_trained_on"] = rest and {key: getattr(rest, key) for key in ("n", "score", "low", "high")}
        on_rest = f"On the other {rest.n:,}, {score.name} is {rest.score:.3f}." if rest else "Give rows that are new."
        log.warning(f"{name} was trained on {fields['trained_on']:,} of these {plural(len(is_new), 'row')}. {on_rest}")

    if score.trivial:
        sign = -1 if score.name in LOWER_IS_BETTER else 1
        method = max(score.trivial, key=lambda each: sign * sum(score.trivial[each]))
        difference, sentence = _compare(name, score, "that", score.trivial[method], is_new)
        its_score = sum(score.trivial[method]) / (sum(score.counts) or score.n)
        fields["baseline"] = {"name": method, "score": its_score, **difference._asdict()}
        sentences += [f"With no model, {method} gets {its_score:.3f}.", sentence]

    for other, first in islice(earlier.items(), 1):
        if not (score.totals and sorted(first.keys) == sorted(score.keys) and sum(first.counts) == sum(score.counts)):
            sentences.append(f"{name} and {other} have no scores on the same records, so they are not compared.")
            continue
        totals = np.empty(score.n)  # Packing may have put the records in another order for each model.
        totals[np.argsort(score.keys, kind="stable")] = np.array(first.totals)[np.argsort(first.keys, kind="stable")]
        difference, sentence = _compare(name, score, other, totals, is_new & _is_new(settings, other, score))
        fields["compared"] = {"model": other, **difference._asdict()}
        sentences.append(sentence)
    return fields, sentences


def _is_new(settings: EvalSettings, name: str, score: Score) -> np.ndarray:
    known = trained_on(settings, name)
    return ~np.isin(score.keys, [] if known is None else known)


def _compare(name: str, score: Score, other: str, totals: ArrayLike, is_new: np.ndarray) -> tuple[Difference, str]:
    """Compare the score with other results on its records. The copies of a record count as one."""
    rows = is_new if is_new.any() else ~is_new
    group = np.unique(np.array(score.keys)[rows], return_inverse=True)[1]
    columns = (totals, score.totals, score.counts or [1] * score.n)
    first, second, counts = (np.bincount(group, np.asarray(column)[rows]) for column in columns)
    difference = compare(score.name, first, second, counts, len(group))
    where = "" if is_new.all() else "On the rows that are new, " if is_new.any() else "On rows that were trained on, "
    sentence = (
        f"{where}{difference.describe(name, other, score.name)} {difference.describe_shortage(len(group), 'row')}"
    )
    return difference, sentence.strip()
