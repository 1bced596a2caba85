"""Validate a narrow task, such as labeling or extracting JSON, by comparing replies with the expected ones."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ...dataset.fingerprints import fingerprint
from ...dataset.packing import ChatRows
from ...dataset.reader import Reader
from ...dataset.records import Conversation
from ...eval.match import greedy_replies, is_match, measure_match, reply_limit
from ...eval.statistics import Score
from ...eval.trivial import MAX_TRAINING_ROWS, Row, Trivial, by_answers
from ...model.batching.batch import DeviceBatch
from ...model.batching.shared_prefix import LabeledCompletion, next_token_group
from ...model.forward import forward_in_batches, labeled_states
from ...model.language_model import LanguageModel
from ..data import ChatData
from .exact_answers import split_last_reply
from .progress import prompt_ending

REPORTED = ("macro_f1", "valid_json", "field_f1")


@dataclass(frozen=True)
class HeldOutAnswers:
    """The last reply of each held-out conversation, and the prompt that leads to it, in the order of packing."""

    prompts: list[list[int]]
    expected: list[str]
    is_truncated: np.ndarray  # The loss of such a conversation does not cover its whole reply.
    all_answers: list[str]  # These include some of the training data's.
    trivial: Trivial

    def measure(self, model: LanguageModel, nats: Tensor) -> tuple[dict[str, float], str, Score]:
        """Return the metrics, one reply beside the expected one, and the score. `nats` is each conversation's loss.

        A reply that has a probability over 1/2 is the greedy one, so only the others have to be generated.
        """
        replies = list(self.expected)
        uncertain = np.flatnonzero((nats.numpy() >= math.log(2)) | self.is_truncated).tolist()
        limit = reply_limit(model.tokenizer, self.expected)
        generated = greedy_replies(model, [self.prompts[index] for index in uncertain], limit) if uncertain else []
        for index, reply in zip(uncertain, generated, strict=True):
            replies[index] = reply
        score = measure_match(self.expected, replies, self.all_answers)
        metrics = {"exact_match": score.score} | {name: score.extras[name] for name in REPORTED if name in score.extras}
        sample = f"{prompt_ending(model, self.prompts[0])} ▸{replies[0]}  (expected: {self.expected[0]})"
        return metrics, sample, replace(score, trivial=self.trivial)


def held_out_answers(data: ChatData) -> HeldOutAnswers | None:
    """Return None if nothing is held out, or if the training data has no exact answers."""
    held_out, tokenizer = data.held_out, data.tokenizer
    assert isinstance(held_out, ChatRows)
    if not len(held_out) or not data.exact_answers:
        return None
    part = held_out.part
    exchanges = [split_last_reply(record, tokenizer) for record in part.records(held_out.order)]
    expected = [reply for _, reply in exchanges]
    is_truncated = part["length"][held_out.order] > held_out.prefix_len + held_out.length

    taught = [split_last_reply(record, tokenizer) for record in data.corpus.train.sample(MAX_TRAINING_ROWS).records()]
    shared = min(data.corpus.train.common_prefix_len(), part.common_prefix_len())
    train, test = ([Row(tokenizer.decode(ids[shared:]), reply) for ids, reply in rows] for rows in (taught, exchanges))
    prompts = [prompt for prompt, _ in exchanges]
    return HeldOutAnswers(
        prompts, expected, is_truncated, data.exact_answers + expected, by_answers(train, test, is_match)
    )


def missed_questions(model: LanguageModel, data: ChatData) -> list[str]:
    """Return the training questions whose answer is not the model's greedy reply, token for token."""
    part = data.corpus.train
    fitting = np.flatnonzero(part["length"] <= model.context)
    groups = []
    for record in part.records(fitting):
        reply = record.ids[record.prompt_len : len(record.loss_mask.rstrip(b"\0"))]
        groups.append(next_token_group(record.ids[: record.prompt_len], [LabeledCompletion(reply, reply)]))
    is_missed = np.ones(len(part), bool)
    is_missed[fitting] = forward_in_batches(model, groups, _count_wrong_tokens).numpy() > 0
    reader = Reader(data.corpus.files, data.settings, "sft", quiet=True)
    records = [record for record, *_ in reader if isinstance(record, Conversation)]
    questions = {fingerprint(record).text_hash: record.messages[-2]["content"] for record in records}
    return [questions[text_hash] for text_hash in part["text_hash"][is_missed].tolist()]


def _count_wrong_tokens(model: LanguageModel, batch: DeviceBatch) -> Tensor:
    """Return, for each completion, how many of its labels are not the likeliest token."""
    assert batch.completion_indices is not None
    hidden = labeled_states(model, batch).hidden.split(model.runtime.logits_chunk(len(model.backbone.head)))
    likeliest = torch.cat([model.backbone.logits(chunk)[:, : len(model.tokenizer)].argmax(-1) for chunk in hidden])
    is_wrong = (likeliest != batch.labels).float()[: batch.num_labels]
    return is_wrong.new_zeros(batch.num_completions).index_add(
        0, batch.completion_indices[: batch.num_labels], is_wrong
    )
