"""Recognize a narrow task, whose replies are labels, JSON, a few words or stock answers, and match them exactly."""

import math
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ..dataset.packing import ChatRows, Part
from ..dataset.tokenizing import TokenizedRecord
from ..model.language_model import LanguageModel
from ..text.renderer import Renderer
from ..text.tokenizer import Tokenizer
from .evidence import MAX_REPLIES, RatedReply, questions_in
from .match import answer_kind, greedy_replies, is_match, measure_match, reply_limit
from .statistics import Score
from .trivial import MAX_TRAINING_ROWS, Row, Trivial, by_answers

MAX_TRAINING_ANSWERS = 2000  # A sample of this size tells what kind of answers the data has.
REPORTED = ("macro_f1", "valid_json", "field_f1")


def exact_answers(train: Part, tokenizer: Tokenizer) -> list[str]:
    """Return a sample of the training replies, or none if they are free text, which no model would match exactly."""
    features = train.tokens.stats.features
    if features.get("tools") or features.get("reasoning"):
        return []
    answers = [split_last_reply(record, tokenizer)[1] for record in train.sample(MAX_TRAINING_ANSWERS).records()]
    # Data that declines what it does not cover has a fixed set of answers, however long they are.
    return [] if answer_kind(answers) == "text" and not features.get("declines") else answers


def split_last_reply(record: TokenizedRecord, tokenizer: Tokenizer) -> tuple[list[int], str]:
    """Return the tokens before the last run of trained ones, and that run's text without the token that ends it."""
    end = len(record.loss_mask.rstrip(b"\0"))
    start = record.loss_mask.rfind(b"\0", 0, end) + 1
    reply = [token for token in record.ids[start:end] if token not in tokenizer.stop_ids]
    return record.ids[:start], tokenizer.decode(reply)


@dataclass(frozen=True)
class HeldOutAnswers:
    """The last reply of each held-out conversation, and the prompt that leads to it, in the order of packing."""

    prompts: list[list[int]]
    expected: list[str]
    is_truncated: np.ndarray  # The loss of such a conversation does not cover its whole reply.
    all_answers: list[str]  # These include some of the training data's.
    trivial: Trivial

    def measure(self, model: LanguageModel, nats: Tensor) -> tuple[dict[str, float], list[str], Score]:
        """Return the metrics, the replies, and the score. `nats` is each conversation's loss.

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
        return metrics, replies, replace(score, trivial=self.trivial)

    def rated(self, model: LanguageModel, replies: list[str], score: Score) -> list[RatedReply]:
        questions = questions_in(Renderer(model.tokenizer), self.prompts[:MAX_REPLIES])
        return list(map(RatedReply, questions, self.expected, replies, score.totals))


def held_out_answers(train: Part, held_out: ChatRows, tokenizer: Tokenizer, answers: list[str]) -> HeldOutAnswers:
    """Prepare the held-out conversations for validation. `answers` are the `exact_answers` of the training data."""
    part = held_out.part
    exchanges = [split_last_reply(record, tokenizer) for record in part.records(held_out.order)]
    expected = [reply for _, reply in exchanges]
    is_truncated = part["length"][held_out.order] > held_out.prefix_len + held_out.length

    taught = [split_last_reply(record, tokenizer) for record in train.sample(MAX_TRAINING_ROWS).records()]
    shared = min(train.common_prefix_len(), part.common_prefix_len())
    known, test = ([Row(tokenizer.decode(ids[shared:]), reply) for ids, reply in rows] for rows in (taught, exchanges))
    prompts = [prompt for prompt, _ in exchanges]
    return HeldOutAnswers(prompts, expected, is_truncated, answers + expected, by_answers(known, test, is_match))
