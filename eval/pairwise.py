"""`--task judge`: two models answer the same prompts, and the score is the second one's share of wins."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import UserError
from ..base.wording import plural
from ..dataset.fingerprints import fingerprint
from ..dataset.reader import detect_stage
from ..dataset.records import Conversation, Pair, Problem
from ..dataset.settings import DataSettings
from ..text.messages import with_default_system
from .evaluation import Evaluation
from .judge import Contest, Judge
from .significance import RELATIONS, compare
from .statistics import wins

log = logging.getLogger(__name__)

MAX_LABELED_PAIRS = 200


class JudgedReplies(NamedTuple):
    prompt: str
    first: str
    second: str
    second_wins: float


class Judgment(NamedTuple):
    fields: dict[str, Any]  # As --json prints them.
    conclusion: str
    replies: list[JudgedReplies]


def judge_models(first: Evaluation, second: Evaluation, judge: Judge) -> Judgment:
    """Prompts that either model was trained on are left out, unless there are no others."""
    neutral, agreement = replace(first, saved=None), None  # It adds no model's own system prompt to the data.
    if _has_pairs(first.settings.data):
        pairs = neutral.read("dpo", Pair, lambda pair: pair, "pair", whole=True)
        agreement, problems = _agreement(judge, pairs), [Problem(pair.prompt, []) for pair in pairs]
    else:
        problems = neutral.read("grpo", Problem, lambda problem: problem, "prompt", whole=True)
    keys = [fingerprint(problem).text_hash for problem in problems]
    is_new = first.is_new(keys) & second.is_new(keys)
    if trained_on := int((~is_new).sum()):
        action = "They are left out." if is_new.any() else "Give prompts that are new."
        log.warning(f"The models were trained on {trained_on:,} of these {plural(len(keys), 'prompt')}. {action}")
    distinct = {keys[index]: problems[index] for index in np.flatnonzero(is_new if is_new.any() else ~is_new)}
    asked = list(distinct.values())[: first.settings.limit]

    replies = [_replies(first, asked), _replies(second, asked)]
    contests = [Contest(problem.prompt, *both) for problem, *both in zip(asked, *replies, strict=True)]
    log.info(f"Asking {judge.name} about {plural(len(contests), 'pair')} of replies")
    outcomes = judge.second_wins(contests)

    share = _share(outcomes)
    words = {
        each.name: fmean(len(text.split()) for text in own) for each, own in zip((first, second), replies, strict=True)
    }
    by_length = fmean(wins([len(each.second) - len(each.first) for each in contests]))
    conclusion = f"By {judge.name}, {second.name} {RELATIONS[share['outcome']]} {first.name}."
    if agreement and agreement["outcome"] != "improved":
        share["outcome"] = "not_measured"
        conclusion = f"No conclusion: {judge.name} is not shown to do better than chance. Choose another --judge."
    elif not agreement:
        conclusion += " The judge itself was not checked: preference pairs as --data_path would do that."
    fields = {"task": "judge", "model": second.name, "against": first.name, "judge": judge.name, "measure": "wins"}
    details = {"ties": outcomes.count(0.5), "words": words, "agreement": agreement, "trained_on": trained_on}
    baseline = {"name": "the longer reply", "score": by_length}
    judged = list(map(JudgedReplies, (problem.question for problem in asked), *replies, outcomes))
    return Judgment(fields | share | details | {"baseline": baseline}, conclusion, judged)


def _has_pairs(data: DataSettings) -> bool:
    with suppress(UserError):  # Prompts alone suit no stage by themselves. Their reader reports any real fault.
        return detect_stage(data) == "dpo"
    return False


def _replies(evaluation: Evaluation, problems: Sequence[Problem]) -> list[str]:
    log.info(f"{evaluation.name} is answering {plural(len(problems), 'prompt')}")
    system = evaluation.data("grpo").system
    chats = [Conversation(with_default_system(problem.prompt, system)) for problem in problems]
    return [message["content"] for message in evaluation.client().ask(chats, evaluation.sampling)]


def _agreement(judge: Judge, pairs: list[Pair]) -> dict[str, Any]:
    """Return how often the judge prefers the chosen reply, in pairs that it was not trained on."""
    seen = np.array([]) if judge.trained_on is None else judge.trained_on
    is_seen = np.isin([fingerprint(pair).text_hash for pair in pairs], seen)
    new = [pair for pair, was_seen in zip(pairs, is_seen, strict=True) if not was_seen][:MAX_LABELED_PAIRS]
    if not new:
        raise UserError(f"{judge.name} was trained on all of these pairs, so they cannot check it. Give others.")
    contests = [Contest(pair.prompt, pair.rejected[-1]["content"], pair.chosen[-1]["content"]) for pair in new]
    share = _share(judge.second_wins(contests))
    interval = "" if share["low"] is None else f" ({share['low']:.0%} to {share['high']:.0%})"
    log.info(
        f"The judge agrees with {share['score']:.0%}{interval} of {plural(len(new), 'labeled pair')}. Chance is 50%."
    )
    return share


def _share(outcomes: Sequence[float]) -> dict[str, Any]:
    """Return the share of wins, its interval, and how it compares with a half."""
    found = compare("wins", [0.5] * len(outcomes), outcomes, [1] * len(outcomes))
    low, high = (None if end is None else min(1.0, max(0.0, 0.5 + end)) for end in (found.low, found.high))
    return {"n": len(outcomes), "score": fmean(outcomes), "low": low, "high": high, "outcome": found.outcome}
