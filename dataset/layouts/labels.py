"""Read a table of texts and their labels, such as `text,label`. The text is the prompt, and the label is the reply."""

import re
from functools import lru_cache

from ..records import Conversation, Problem
from .chats import prompt_messages, read_conversation, read_prompt
from .fields import FALSE_WORDS, TRUE_WORDS, BadField, as_answer, as_word, is_blank, normalize_name
from .problems import read_problem
from .row import KNOWN_NAMES, Preview, Row, WrongLayout
from .steps import is_math_shepherd

# Groups of names, as in FIELD_NAMES: a later group counts only in a row that has no name from an earlier one.
TEXT_NAMES = [
    "text sentence utterance message review tweet comment phrase sms email review_text comment_text tweet_text".split(),
    "content body description document ticket feedback headline title".split(),
]
LABEL_NAMES = [
    "label_text label_name class_name category_name intent_name".split(),  # `label` is then the class's number.
    "label category intent class sentiment".split(),
    "labels topic emotion tag classification polarity".split(),
]
LABEL_TABLE_NAMES = {name for group in (*TEXT_NAMES, *LABEL_NAMES) for name in group}
COLUMN_NAMES = KNOWN_NAMES | LABEL_TABLE_NAMES  # All that some layout reads, by which a header is recognized.
# Beside one of these, a category or a topic describes the prompt, and only `label` answers it.
TASK_NAMES = {"prompt", "instruction", "problem"}
LABEL_LAYOUT = "text and label"
PADDING_IN_ARRAY = re.compile(r'(?<=[\[,]") +| +(?="[,\]])')
FLAG_WORDS = {*TRUE_WORDS, *FALSE_WORDS, ""}


def is_label_table(row: Row, part: str) -> bool:
    """Return whether a row has a text and an answer, at least one of them under a name from this file.

    `part` is "response" for fine-tuning, and "answer" for reinforcement learning.
    """
    if any(map(row.has, ("messages", "choices", "steps", "chosen"))) or is_math_shepherd(row):
        return False
    if _has_own_prompt(row) and (row.has("answer") or row.has("response")):
        return False
    return bool(_text_names(row) and _label_names(row, part))


def read_label_conversation(row: Row) -> Conversation:
    row.assigned = {"prompt": _text_names(row), "response": _label_names(row, "response")}
    conversation = read_conversation(row)
    row.refuse_unused_text()
    reply = conversation.messages[-1]
    label = PADDING_IN_ARRAY.sub("", reply["content"]) if reply["content"].startswith('["') else reply["content"]
    row.label_was_padded = reply["content"] != label.strip()
    reply["content"] = label.strip()
    return conversation


def read_label_problem(row: Row) -> Problem:
    row.assigned = {"prompt": _text_names(row), "answer": _label_names(row, "answer")}
    problem = read_problem(row)
    row.refuse_unused_text()
    return problem


@lru_cache(maxsize=1)
def label_columns(preview: Preview) -> list[str]:
    """Return the columns that each say whether one label applies, if at least half of a file's columns do.

    A column with a few odd values still counts, so that those are reported and its label is not lost.
    """
    filled = {name: [as_word(v) for v in values if not is_blank(v)] for name, values in preview.columns.items()}
    flags = [name for name, words in filled.items() if 4 * sum(map(FLAG_WORDS.__contains__, words)) >= 3 * len(words)]
    if sum(bool(filled[name]) for name in flags) < max(2, len(filled) - len(flags)):
        return []
    return [name for name in flags if filled[name] or name not in LABEL_TABLE_NAMES]


def has_label_columns(row: Row) -> bool:
    return bool(label_columns(row.preview))


def read_label_columns(row: Row) -> Conversation:
    """Read a table with a column for each label. The reply is a sorted JSON array of the names of those that apply."""
    flags = label_columns(row.preview)
    row.used |= dict.fromkeys(flags)
    texts = [name for name in _text_names(row) if name not in flags]
    row.assigned = {
        "prompt": texts or row.first_group([name for name in group if name not in flags] for group in TEXT_NAMES)
    }
    if not row.has("prompt"):
        problem = (
            f"has a column for each label, but none that is known to hold the text: its fields are {row.field_list}"
        )
        raise WrongLayout("the file", problem, "Name it: --columns prompt=FIELD")
    prompt = prompt_messages(read_prompt(row))
    row.refuse_unused_text()
    marks = {name: as_word(value) for name, value in row.original.items() if normalize_name(name) in flags}
    if odd := next((name for name, mark in marks.items() if mark not in FLAG_WORDS), None):
        raise BadField(odd, f"is {marks[odd]!r}, but a label's column should hold 1 or 0")
    labels = sorted(name.strip() for name, mark in marks.items() if mark in TRUE_WORDS)
    return Conversation([*prompt, {"role": "assistant", "content": as_answer(labels, "the labels")}])


def _has_own_prompt(row: Row) -> bool:
    """Return whether a prompt is there under a usual name. Beside a label, `user` is who wrote the text."""
    return row.has("prompt") and ("prompt" in row.columns or row.names("prompt") != ["user"] or row.has("response"))


def _text_names(row: Row) -> list[str]:
    if "prompt" in row.columns:
        return row.names("prompt")
    own = row.names("prompt") if _has_own_prompt(row) else []
    return list(dict.fromkeys(own + row.first_group(TEXT_NAMES[:1] if own else TEXT_NAMES)))


def _label_names(row: Row, part: str) -> list[str]:
    if usual := row.names(part) or row.names("response"):
        return usual
    names = row.first_group(LABEL_NAMES)
    if "prompt" not in row.columns and TASK_NAMES.intersection(_text_names(row)):
        return [name for name in names if name == "label"]
    return names
