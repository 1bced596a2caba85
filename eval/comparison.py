"""Set a score beside a trivial method's, beside other models', and beside the rows that its model was trained on."""

import logging
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..base.wording import plural
from .evaluation import Evaluation
from .search import which_to_use
from .significance import LOWER_IS_BETTER, Difference, compare
from .statistics import Score

log = logging.getLogger(__name__)


def put_in_context(
    evaluation: Evaluation, score: Score, first: tuple[Evaluation, Score] | None
) -> tuple[dict[str, Any], str]:
    """Return what --json adds to a model's score, and the same in sentences. Later models are compared with the first.

    Results are compared on the rows that no model in the comparison was trained on, if there are any.
    """
    name, is_new = evaluation.name, evaluation.is_new(score.keys)
    trained_on = None if evaluation.trained_on is None else int((~is_new).sum())
    fields: dict[str, Any] = {"baseline": None, "trained_on": trained_on}
    sentences = []
    if trained_on:
        rest = score.where(is_new) if is_new.any() and score.totals else None
        fields["not_trained_on"] = rest and rest.estimate()
        on_rest = f"On the other {rest.n:,}, {score.name} is {rest.score:.3f}." if rest else "Give rows that are new."
        log.warning(f"{name} was trained on {trained_on:,} of these {plural(len(is_new), 'row')}. {on_rest}")

    if score.trivial and not evaluation.search:
        sign = -1 if score.name in LOWER_IS_BETTER else 1
        method = max(score.trivial, key=lambda each: sign * sum(score.trivial[each]))
        difference, sentence = _compare(name, score, "that", score.trivial[method], is_new)
        its_score = sum(score.trivial[method]) / (sum(score.counts) or score.n)
        fields["baseline"] = {"name": method, "score": its_score, **difference._asdict()}
        sentences += [f"With no model, {method} gets {its_score:.3f}.", sentence]

    if first:
        other, theirs = first
        if score.totals and sorted(theirs.keys) == sorted(score.keys) and sum(theirs.counts) == sum(score.counts):
            totals = np.empty(score.n)  # Packing may have put the records in another order for each model.
            totals[np.argsort(score.keys, kind="stable")] = np.take(
                theirs.totals, np.argsort(theirs.keys, kind="stable")
            )
            difference, sentence = _compare(name, score, other.name, totals, is_new & other.is_new(score.keys))
            fields["compared"] = {"model": other.name, **difference._asdict()}
            if other.search:
                sentence += f" {which_to_use(difference.outcome, name, other.search, other.name)}"
        else:
            sentence = f"{name} and {other.name} have no scores on the same records, so they are not compared."
        sentences.append(sentence)
    return fields, " ".join(sentences)


def _compare(name: str, score: Score, other: str, totals: ArrayLike, is_new: np.ndarray) -> tuple[Difference, str]:
    """Compare the score with other results on its records. The copies of a record count as one."""
    rows = is_new if is_new.any() else ~is_new
    group = np.unique(np.array(score.keys)[rows], return_inverse=True)[1]
    columns = (totals, score.totals, score.counts or [1] * score.n)
    first, second, counts = (np.bincount(group, np.asarray(column)[rows]) for column in columns)
    difference = compare(score.name, first, second, counts, len(group))
    where = "" if is_new.all() else "On the rows that are new, " if is_new.any() else "On rows that were trained on, "
    shortage = difference.describe_shortage(len(group), "row")
    return difference, f"{where}{difference.describe(name, other, score.name)} {shortage}".strip()
