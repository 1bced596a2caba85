"""Recognize a narrow task: one whose replies are labels, JSON or a few words, and so can be matched exactly."""

from ...dataset.packing import Part
from ...dataset.tokenizing import TokenizedRecord
from ...eval.match import answer_kind
from ...text.tokenizer import Tokenizer

MAX_TRAINING_ANSWERS = 2000  # A sample of this size tells what kind of answers the data has.


def exact_answers(train: Part, tokenizer: Tokenizer) -> list[str]:
    """Return a sample of the training replies, or none if they are free text, which no model would match exactly."""
    features = train.tokens.stats.features
    if features.get("tools") or features.get("reasoning"):
        return []
    answers = [split_last_reply(record, tokenizer)[1] for record in train.sample(MAX_TRAINING_ANSWERS).records()]
    return [] if answer_kind(answers) == "text" else answers


def split_last_reply(record: TokenizedRecord, tokenizer: Tokenizer) -> tuple[list[int], str]:
    """Return the tokens before the last run of trained ones, and that run's text without the token that ends it."""
    end = len(record.loss_mask.rstrip(b"\0"))
    start = record.loss_mask.rfind(b"\0", 0, end) + 1
    reply = [token for token in record.ids[start:end] if token not in tokenizer.stop_ids]
    return record.ids[:start], tokenizer.decode(reply)
