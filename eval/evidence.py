"""Gather what a verdict rests on: each held-out record's score, replies to other prompts, and the answers given back.

It is all stored in run.json, so that a resumed run and a report come to the same verdict.
"""

from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from ..dataset.fingerprints import hash_text
from ..dataset.labeled import next_token_sequence
from ..dataset.records import Conversation
from ..formats.run import Baselines, Evidence, Example, Recall
from ..model.batching.batch import DeviceBatch
from ..model.batching.shared_prefix import PrefixGroup
from ..model.forward import forward_in_batches, labeled_states
from ..model.language_model import LanguageModel
from ..text.dialect import QUESTION
from ..text.renderer import Renderer
from .match import greedy_replies
from .statistics import Score

MAX_GROUPS = 1000  # More are merged, which leaves the comparison valid and run.json small.
REPLY_TOKENS = 32
MAX_REPLIES = 500
MAX_EXAMPLES = 10
MAX_CHARACTERS = 300
GENERAL_QUESTIONS = (
    "What is photosynthesis?",
    "What is the capital of France?",
    "Write one sentence about the sea.",
    "How do I boil an egg?",
    "Hello! Who are you?",
)


class Watched(NamedTuple):
    prompt: list[int]
    expected: str = ""


class RatedReply(NamedTuple):
    prompt: str
    expected: str
    reply: str
    rating: float  # More is better.


def baselines(score: Score | None, start: Evidence) -> Baselines:
    """Return what is the same for all weights: the measure, the records, and the results to compare with."""
    if score is None:
        return {"start": start}
    return {
        "measure": score.name,
        "records": hash_text(str(np.unique(score.keys).tolist())),
        "counts": _by_group(score, score.counts or [1] * score.n),
        "trivial": {name: _by_group(score, totals) for name, totals in score.trivial.items()},
        "start": start,
    }


def record_scores(score: Score | None) -> Evidence:
    return {"totals": _by_group(score, score.totals)} if score else {}


def watched_replies(model: LanguageModel, watched: Sequence[Watched]) -> tuple[Evidence, list[RatedReply]]:
    """Return how the model's greedy replies begin, to general questions and to these held-out prompts."""
    renderer = Renderer(model.tokenizer)
    general = [renderer.prompt([{"role": "user", "content": question}]) for question in GENERAL_QUESTIONS]
    prompts = [prompt[1 - model.context :] for prompt in (*general, *(each.prompt for each in watched))]
    replies = greedy_replies(model, prompts, REPLY_TOKENS, labels=False)
    held_out = replies[len(general) :]
    questions = questions_in(renderer, [each.prompt for each in watched])
    rated = [
        RatedReply(question, each.expected, reply, _likeness(each.expected, reply))
        for question, each, reply in zip(questions, watched, held_out, strict=True)
    ]
    by_question = dict(zip(GENERAL_QUESTIONS, replies, strict=False))
    return {"general_replies": by_question, "held_out_replies": list(map(_shortened, held_out))}, rated


def _likeness(expected: str, reply: str) -> float:
    """Compare as many words as a reply of REPLY_TOKENS has room for."""
    wanted, found = (text.lower().split()[: REPLY_TOKENS // 2] for text in (expected, reply))
    return SequenceMatcher(None, wanted, found).ratio() if expected else 0


def questions_in(renderer: Renderer, prompts: Sequence[list[int]]) -> list[str]:
    """Return each prompt's last turn, without what the template writes around it."""
    decode = renderer.tokenizer.decode
    opening, _, closing = decode(renderer.prompt([QUESTION])).rpartition(QUESTION["content"])
    header = opening[opening.rstrip().rfind("\n") :] if "\n" in opening.rstrip() else opening
    texts = (decode(prompt).removesuffix(closing) for prompt in prompts)
    return [(text.rpartition(header)[2] if header.strip() else text).strip() for text in texts]


def starting_replies(rated: Sequence[RatedReply]) -> Evidence:
    return {"held_out_replies": [_shortened(each.reply) for each in rated[:MAX_REPLIES]]} if rated else {}


def worst_replies(start: Evidence, rated: Sequence[RatedReply]) -> Evidence:
    """Of replies that are equally bad, those that were right at the start come first."""
    examples = [
        (
            rating,
            Example(prompt=_shortened(prompt), expected=_shortened(expected), before=before, after=_shortened(reply)),
        )
        for (prompt, expected, reply, rating), before in zip(rated, start.get("held_out_replies", ()), strict=False)
    ]
    examples.sort(key=lambda pair: (pair[0], pair[1]["before"] != pair[1]["expected"]))
    return {"worst": [example for _, example in examples[:MAX_EXAMPLES]]} if examples else {}


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_CHARACTERS else f"{text[:MAX_CHARACTERS]}…"


def recall(model: LanguageModel, rows: Sequence[Conversation]) -> Recall:
    """Return the rows' loss, and the questions whose answer is not the model's greedy reply, token for token."""
    renderer = Renderer(model.tokenizer)
    sequences = [next_token_sequence(row, renderer, model.context + 1) for row in rows]
    fitting = [index for index, each in enumerate(sequences) if 0 < len(each.input_ids) < model.context]
    groups = [PrefixGroup([], [sequences[index]]) for index in fitting]
    wrong, nats = forward_in_batches(model, groups, _wrong_tokens_and_nats).view(-1, 2).T
    given_back = set(compress(fitting, wrong == 0))
    loss = float(nats.sum()) / max(1, sum(sequences[index].num_labels for index in fitting))
    missed = [row.question for index, row in enumerate(rows) if index not in given_back]
    return {"rows": len(rows), "missed": missed, "loss": loss}


def _wrong_tokens_and_nats(model: LanguageModel, batch: DeviceBatch) -> Tensor:
    """Return, for each completion, how many of its labels are not the likeliest token, and their total loss."""
    assert batch.completion_indices is not None
    count, chunk = batch.num_labels, model.runtime.logits_chunk(len(model.backbone.head))
    hidden = labeled_states(model, batch).hidden[:count]
    by_label = []
    for states, labels in zip(hidden.split(chunk), batch.labels[:count].split(chunk), strict=True):
        logits = model.backbone.logits(states)[:, : len(model.tokenizer)]
        nats = F.cross_entropy(logits, labels, reduction="none")
        by_label.append(torch.stack([(logits.argmax(-1) != labels).float(), nats], dim=1))
    totals = by_label[0].new_zeros(batch.num_completions, 2)
    return totals.index_add(0, batch.completion_indices[:count], torch.cat(by_label))


def _by_group(score: Score, values: ArrayLike) -> list[float]:
    """Sum the values over each group of near-duplicates, since only whole groups are independent of each other."""
    group = np.unique(score.keys, return_inverse=True)[1] % MAX_GROUPS
    return [round(total, 6) for total in np.bincount(group, np.asarray(values, float)).tolist()]
