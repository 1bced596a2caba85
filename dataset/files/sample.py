"""Sample the text that a tokenizer is trained on."""

import random
import re

from ...text.template import CHATML, ChatTemplate
from ...text.vocabulary import CONTROL_TOKENS, TAGS
from ..records import Choice, Passage, messages_of, tools_of
from ..settings import TRAINING, DataSettings
from .reader import Reader

MAX_SAMPLE_CHARS = 20_000_000  # A tokenizer gains nothing from more text than this.


def text_sample(settings: DataSettings, stage: str | None = None, quiet: bool = False) -> list[str]:
    """Return all of the data's text, or a uniform sample if there is too much, without special tokens.

    Each record draws a random number and is kept if that is below a threshold, which falls as the sample fills up.
    It logs which files it leaves out, unless it is `quiet` because the data will be read again for training.
    """
    template = ChatTemplate(CHATML, {})
    rng = random.Random(0)
    threshold = 1.0
    size = 0
    kept: list[tuple[float, str]] = []
    reader = Reader(settings.files(), settings, stage, splits=settings.splits(TRAINING), quiet=quiet)
    for record, _, _ in reader:
        draw = rng.random()
        if draw >= threshold:
            continue
        if isinstance(record, Passage):
            text = record.text
        elif isinstance(record, Choice):
            text = " ".join([record.prompt, *record.choices])
        else:
            text = template.render(messages=messages_of(record), tools=tools_of(record))
        kept.append((draw, text))
        size += len(text)
        if size > MAX_SAMPLE_CHARS:
            threshold *= 0.8
            kept = [(draw, text) for draw, text in kept if draw < threshold]
            size = sum(len(text) for _, text in kept)
    special_tokens = re.compile("|".join(map(re.escape, CONTROL_TOKENS + TAGS)))
    return [piece for _, text in kept for piece in special_tokens.split(text)]
