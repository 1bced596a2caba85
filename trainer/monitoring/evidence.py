"""Gather what a verdict rests on: each held-out record's score, replies to other prompts, and the answers given back.

It is all stored in run.json, so that a resumed run and a report come to the same verdict.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...dataset.fingerprints import hash_text
from ...eval.match import greedy_replies
from ...eval.statistics import Score
from ...model.language_model import LanguageModel
from ...text.renderer import Renderer
from ..data import ChatData, TrainingData
from .answers import missed_questions

Evidence = dict[str, Any]

MAX_GROUPS = 1000  # More are merged, which leaves the comparison valid and run.json small.
REPLY_TOKENS = 32
GENERAL_QUESTIONS = (
    "What is photosynthesis?",
    "What is the capital of France?",
    "Write one sentence about the sea.",
    "How do I boil an egg?",
    "Hello! Who are you?",
)


def describe_held_out(score: Score | None) -> Evidence:
    """Return what is the same for all weights: the measure, the records, and the trivial methods' results."""
    if score is None:
        return {}
    return {
        "measure": score.name,
        "records": hash_text(str(np.unique(score.keys).tolist())),
        "counts": _by_group(score, score.counts or [1] * score.n),
        "trivial": {name: _by_group(score, totals) for name, totals in score.trivial.items()},
    }


def gather_evidence(
    model: LanguageModel, data: TrainingData, score: Score | None, with_replies: bool, with_recall: bool
) -> Evidence:
    """Return the evidence about the model's current weights."""
    evidence: Evidence = {"totals": _by_group(score, score.totals)} if score else {}
    if with_replies:
        renderer = Renderer(model.tokenizer)
        general = [renderer.prompt([{"role": "user", "content": question}]) for question in GENERAL_QUESTIONS]
        replies = _replies(model, [*general, *data.prompts_to_watch])
        evidence["general_replies"] = dict(zip(GENERAL_QUESTIONS, replies, strict=False))
        evidence["held_out_replies"] = replies[len(general) :]
    if with_recall and isinstance(data, ChatData) and data.corpus.by_heart:
        evidence["taught"] = len(data.corpus.train)
        evidence["missed"] = missed_questions(model, data)
    return evidence


def _replies(model: LanguageModel, prompts: Sequence[list[int]]) -> list[str]:
    return greedy_replies(model, [prompt[1 - model.context :] for prompt in prompts], REPLY_TOKENS, labels=False)


def _by_group(score: Score, values: ArrayLike) -> list[float]:
    """Sum the values over each group of near-duplicates, since only whole groups are independent of each other."""
    group = np.unique(score.keys, return_inverse=True)[1] % MAX_GROUPS
    return [round(total, 6) for total in np.bincount(group, np.asarray(values, float)).tolist()]
