"""Gather what a verdict rests on: each held-out record's score, replies to other prompts, and the answers given back.

It is all stored in run.json, so that a resumed run and a report come to the same verdict.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..dataset.corpus import Corpus
from ..dataset.fingerprints import fingerprint, hash_text
from ..dataset.reader import Reader
from ..dataset.records import Conversation
from ..dataset.settings import DataSettings
from ..formats.run import Baselines, Evidence
from ..model.batching.batch import DeviceBatch
from ..model.batching.shared_prefix import LabeledCompletion, next_token_group
from ..model.forward import forward_in_batches, labeled_states
from ..model.language_model import LanguageModel
from ..text.renderer import Renderer
from .match import greedy_replies
from .statistics import Score

MAX_GROUPS = 1000  # More are merged, which leaves the comparison valid and run.json small.
REPLY_TOKENS = 32
GENERAL_QUESTIONS = (
    "What is photosynthesis?",
    "What is the capital of France?",
    "Write one sentence about the sea.",
    "How do I boil an egg?",
    "Hello! Who are you?",
)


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


def watched_replies(model: LanguageModel, held_out_prompts: Sequence[list[int]]) -> Evidence:
    """Return how the model's greedy replies begin, to general questions and to these prompts."""
    renderer = Renderer(model.tokenizer)
    general = [renderer.prompt([{"role": "user", "content": question}]) for question in GENERAL_QUESTIONS]
    prompts = [prompt[1 - model.context :] for prompt in (*general, *held_out_prompts)]
    replies = greedy_replies(model, prompts, REPLY_TOKENS, labels=False)
    by_question = dict(zip(GENERAL_QUESTIONS, replies, strict=False))
    return {"general_replies": by_question, "held_out_replies": replies[len(general) :]}


def recall(model: LanguageModel, corpus: Corpus, settings: DataSettings) -> Evidence:
    """Return the training questions whose answer is not the model's greedy reply, token for token."""
    part = corpus.train
    fitting = np.flatnonzero(part["length"] <= model.context)
    groups = []
    for record in part.records(fitting):
        reply = record.ids[record.prompt_len : len(record.loss_mask.rstrip(b"\0"))]
        groups.append(next_token_group(record.ids[: record.prompt_len], [LabeledCompletion(reply, reply)]))
    is_missed = np.ones(len(part), bool)
    is_missed[fitting] = forward_in_batches(model, groups, _count_wrong_tokens).numpy() > 0
    reader = Reader(corpus.files, settings, "sft", quiet=True)
    records = [record for record, *_ in reader if isinstance(record, Conversation)]
    questions = {fingerprint(record).text_hash: record.messages[-2]["content"] for record in records}
    return {"taught": len(part), "missed": [questions[key] for key in part["text_hash"][is_missed].tolist()]}


def _count_wrong_tokens(model: LanguageModel, batch: DeviceBatch) -> Tensor:
    """Return, for each completion, how many of its labels are not the likeliest token."""
    assert batch.completion_indices is not None
    hidden = labeled_states(model, batch).hidden.split(model.runtime.logits_chunk(len(model.backbone.head)))
    likeliest = torch.cat([model.backbone.logits(chunk)[:, : len(model.tokenizer)].argmax(-1) for chunk in hidden])
    is_wrong = (likeliest != batch.labels).float()[: batch.num_labels]
    return is_wrong.new_zeros(batch.num_completions).index_add(
        0, batch.completion_indices[: batch.num_labels], is_wrong
    )


def _by_group(score: Score, values: ArrayLike) -> list[float]:
    """Sum the values over each group of near-duplicates, since only whole groups are independent of each other."""
    group = np.unique(score.keys, return_inverse=True)[1] % MAX_GROUPS
    return [round(total, 6) for total in np.bincount(group, np.asarray(values, float)).tolist()]
