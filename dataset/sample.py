"""Text to learn a tokenizer from."""

import random
import re

from ..model.template import CHATML, ChatTemplate
from ..model.vocabulary import CONTROL_TOKENS, TAGS
from .reader import Reader
from .records import Choice, Passage, Solution, messages_of
from .settings import DataSettings

ENOUGH = 20_000_000  # Characters. A tokenizer learns no more from more text than this.


def text_sample(settings: DataSettings, stage: str | None = None) -> list[str]:
    """All of the text, or an even sample of a large input: each record draws a lot, and the lowest lots stay."""
    template, markers = ChatTemplate(CHATML, {}), re.compile("|".join(map(re.escape, CONTROL_TOKENS + TAGS)))
    rng, share, size = random.Random(0), 1.0, 0
    kept: list[tuple[float, str]] = []
    for record, _, _ in Reader(settings.files(), settings, stage):
        if (lot := rng.random()) >= share:
            continue
        if isinstance(record, Passage):
            text = record.text
        elif isinstance(record, Choice):
            text = " ".join([record.prompt, *record.choices])
        else:
            text = template.render(
                messages=messages_of(record), tools=[] if isinstance(record, Solution) else record.tools
            )
        kept.append((lot, text))
        size += len(text)
        if size > ENOUGH:
            share *= 0.8
            kept = [entry for entry in kept if entry[0] < share]
            size = sum(len(text) for _, text in kept)
    return [piece for _, text in kept for piece in markers.split(text)]
