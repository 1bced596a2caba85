"""Multiple choice, worded as lm-evaluation-harness words the same benchmarks, so that scores can be compared."""

import re
from typing import Any

from ..fields import BadField, as_fields, as_list, as_text, decoded, first_of
from ..records import Choice
from .row import Row


def read_choices(row: Row) -> Choice:
    """MosaicML's layout, MMLU's, and AI2's with its question nested or not."""
    question, name = row.get("prompt")
    options, options_name = row.get("choices")
    if isinstance(question, dict):
        options, question = question.get("choices"), question.get("stem")
    options = decoded(options, options_name)
    labels: list[Any] = []
    if isinstance(options, dict):
        labels, options = as_list(options.get("label"), options_name), options.get("text")
    options = as_list(options, options_name)
    if options and isinstance(options[0], dict):
        labelled = [as_fields(option, options_name) for option in options]
        options, labels = ([option.get(key) for option in labelled] for key in ("text", "label"))
    text = as_text(question, name)
    if name != "query" and not text.startswith("Question:"):  # MosaicML's query may be a sentence to complete.
        text = f"Question: {text}"
    unanswered = text.startswith("Question:") and not text.rstrip().endswith("Answer:")
    return _choice(row, text + "\nAnswer:" * unanswered, [as_text(option, options_name) for option in options], labels)


def read_piqa(row: Row) -> Choice:
    goal, *options = (_take(row, name) for name in ("goal", "sol1", "sol2"))
    return _choice(row, f"Question: {goal}\nAnswer:", options, [])


def read_hellaswag(row: Row) -> Choice:
    start = f"{_take(row, 'ctx_a')} {_take(row, 'ctx_b').capitalize()}" if "ctx_a" in row.fields else _take(row, "ctx")
    topic, (endings, name) = _take(row, "activity_label"), row.get("choices")
    texts = [f"{topic}: {start}" if topic else start, *(as_text(ending, name) for ending in as_list(endings, name))]
    # The items from wikiHow mark their parts in brackets.
    context, *options = (
        re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ") for text in texts
    )
    return _choice(row, context, options, [])


def has_choices(row: Row) -> bool:
    question = first_of(row.fields, "question")
    return row.has("prompt", "choices") or (isinstance(question, dict) and "choices" in question)


def _take(row: Row, name: str) -> str:
    row.used[name] = None
    return as_text(row.fields.get(name), name)


def _choice(row: Row, context: str, options: list[str], labels: list[Any]) -> Choice:
    """The right one is given by its label, its place counted from 0, or its letter."""
    value, name = row.get("gold")
    places = [str(place) for place in range(len(options))]
    key, letters = as_text(value, name).strip(), [chr(ord("A") + place) for place in range(len(options))]
    if len(options) < 2 or not all(map(str.strip, options)) or not context.strip():
        raise BadField("the question", "needs some text, and two or more choices that are not empty")
    if not key:
        raise BadField(name, "is missing", "Give the right choice; for PIQA, put NAME-labels.lst beside NAME.jsonl.")
    for keys in (list(map(str, labels)), places, letters):
        if key in keys[: len(options)]:
            return Choice(context, options, keys.index(key))
    raise BadField(name, f"is {key[:30]!r}, which is none of the {len(options)} choices (counted from 0)")
