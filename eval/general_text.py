"""Measure what tuning has cost a model on ordinary prose.

The text is ten short paragraphs of English on unrelated subjects. A language model wrote them for this purpose.
"""

import math
from importlib.resources import files

from ..model.batching.shared_prefix import LabeledCompletion, next_token_group
from ..model.forward import completion_log_probs, forward_in_batches
from ..model.language_model import LanguageModel


def general_paragraphs() -> list[str]:
    return files(__package__).joinpath("general_text.txt").read_text(encoding="utf-8").splitlines()


def general_bits_per_byte(model: LanguageModel) -> float:
    """Return the model's bits per byte on the paragraphs, each read as a document of its own."""
    paragraphs = general_paragraphs()
    tokenizer = model.tokenizer
    start = tokenizer.start_of_text or [tokenizer.end_of_text]
    groups = [next_token_group(start, [LabeledCompletion(ids, ids)]) for ids in tokenizer.encode_batch(paragraphs)]
    nats = -float(forward_in_batches(model, groups, completion_log_probs).sum())
    return nats / math.log(2) / sum(len(paragraph.encode()) for paragraph in paragraphs)
