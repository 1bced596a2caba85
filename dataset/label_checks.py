"""Find what is suspect in a dataset's class labels: near duplicates, unseen ones, and one that is nearly all."""

import re
from collections import Counter

from ..base.wording import plural
from .layouts.labels import LABEL_LAYOUT
from .stats import ReadStats

MAX_LABELS = 1000
MIN_ROWS_PER_LABEL = 5  # On average. Short replies that are more varied than this are answers, not classes.
NEARLY_ALL = 0.9
MAX_LISTED = 5
MAX_NEW_LABELS = 0.2
MAX_NEW_REPLIES = 0.01
MAX_RATINGS = 11  # Up to this many numbers are the points of a scale.
MAX_LABEL_WORDS = 6


def class_labels(replies: Counter[str], stats: ReadStats) -> list[str]:
    """Return the replies, with the commonest first, if they are a closed set from which every answer is chosen.

    The share of replies that occur once is the chance that the next one is new (Good 1953). Outside a table of
    labels, numbers are taken for the answers to sums, and JSON is put together from parts, so neither is closed.
    """
    is_label_table = any(layout.startswith(LABEL_LAYOUT) for layout in stats.layouts)
    seen_once = sum(count == 1 for count in replies.values())
    is_closed = seen_once <= (MAX_NEW_LABELS if is_label_table else MAX_NEW_REPLIES) * replies.total()
    are_sums = not is_label_table and len(replies) > MAX_RATINGS and any(map(str.isdecimal, replies))
    are_composed = any(reply.startswith(("{", "[")) for reply in replies)
    are_short = all(len(reply.split()) <= MAX_LABEL_WORDS for reply in replies)
    if len(replies) < 2 or not is_closed or are_sums or are_composed or not (is_label_table or are_short):
        return []
    return [label for label, _ in replies.most_common()]


def label_warnings(train: Counter[str], held_out: Counter[str], stats: ReadStats) -> list[str]:
    """Return a sentence for each fault, given how often each reply occurs. Replies that are not labels give none."""
    labels = train + held_out
    is_label_table = any(layout.startswith(LABEL_LAYOUT) for layout in stats.layouts)
    are_classes = is_label_table or labels.total() >= MIN_ROWS_PER_LABEL * len(labels)
    is_json = any(label.startswith("{") for label in labels)
    if not train or not are_classes or is_json or len(labels) > MAX_LABELS:
        return []
    warnings = []
    spellings: dict[str, list[str]] = {}
    for label, count in labels.most_common():
        spellings.setdefault(re.sub(r"[\s_]+", "", label.casefold()), []).append(f"{label!r} ({count:,})")
    if groups := [" and ".join(group) for group in spellings.values() if len(group) > 1]:
        warnings.append(
            f"Labels that differ only in case or spacing are learned as different classes: {_listed(groups)}. "
            "Spell each one way."
        )
    if unseen := [repr(label) for label in held_out if label not in train]:
        warnings.append(
            f"{plural(len(unseen), 'label')} seen only in validation, and so never learned: {_listed(unseen)}. "
            "Add training rows for each."
        )
    commonest, count = train.most_common(1)[0]
    if count >= NEARLY_ALL * train.total() and train.total() > 1:
        warnings.append(
            f"The label {commonest!r} is {count / train.total():.1%} of the training rows, so a model that always "
            "gives it looks that accurate. Add rows of the other classes."
        )
    return warnings


def _listed(items: list[str]) -> str:
    more = f"; and {len(items) - MAX_LISTED:,} more" if len(items) > MAX_LISTED else ""
    return "; ".join(items[:MAX_LISTED]) + more
