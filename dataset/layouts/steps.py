"""Read solutions with a label on each step: TRL's, PRM800K's, Math-Shepherd's, or the index of the first error."""

import re
from typing import Any

from ...base.wording import plural
from ...text.messages import Message
from ..records import Solution
from .chats import prompt_messages, read_prompt
from .fields import BadField, Fields, as_fields, as_list, as_text, as_texts, is_blank, parse_if_string
from .row import Row, SkipRecord

SHEPHERD_TAG = "ки"
LABEL_VALUES = {
    **dict.fromkeys(("true", "1", "1.0", "+", "yes", "correct"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "-", "no", "incorrect"), False),
}


def read_labeled_steps(row: Row) -> Solution:
    steps = as_texts(*row.get("steps"))
    value, name = row.get("labels")
    labels = [label.strip().lower() for label in as_texts(value, name)]
    if unknown := [label for label in labels if label not in LABEL_VALUES]:
        raise BadField(name, f"holds {unknown[0][:30]!r}, but each label should be true or false")
    if len(labels) != len(steps):
        raise BadField(name, f"has {plural(len(labels), 'label')} for {plural(len(steps), 'step')}")
    return _solution(prompt_messages(read_prompt(row)), steps, [LABEL_VALUES[label] for label in labels])


def read_first_wrong(row: Row) -> Solution:
    """Read steps with the index of the first wrong one, which is null or -1 when every step is correct.

    The steps after that one have no label, so they are left out.
    """
    steps = as_texts(*row.get("steps"))
    value, name = row.get("first_wrong")
    if isinstance(value, bool):
        raise outcome_labels_error()
    number = re.fullmatch(r"(-1|\d{1,9})(\.0)?", "-1" if is_blank(value) else as_text(value, name).strip())
    if not number or int(number[1]) >= len(steps):
        expected = f"an index from 0 into its {plural(len(steps), 'step')}"
        raise BadField(name, f"is {str(value)[:30]!r}, but should be {expected}")
    wrong = int(number[1])
    if wrong >= 0:
        steps = steps[: wrong + 1]
    return _solution(prompt_messages(read_prompt(row)), steps, [index != wrong for index in range(len(steps))])


def is_prm800k(row: Row) -> bool:
    return "question" in row.fields and "'completions'" in str(row.fields.get("label")).replace('"', "'")


def read_prm800k(row: Row) -> Solution:
    """Read the path that the labeler took. A neutral step counts as correct, as in Lightman et al. 2023."""
    question, label = (as_fields(parse_if_string(row.fields[name], name), name) for name in ("question", "label"))
    row.used |= dict.fromkeys(("question", "label"))
    steps = []
    labels = []
    for step in (as_fields(step, "label.steps") for step in as_list(label.get("steps"), "label.steps")):
        taken, is_last = _step_taken(step)
        if taken.get("rating") is None:
            break
        steps.append(as_text(taken.get("text"), "label.steps.text"))
        labels.append(taken["rating"] != -1)
        if is_last:
            break
    return _solution([{"role": "user", "content": as_text(question.get("problem"), "question.problem")}], steps, labels)


def is_math_shepherd(row: Row) -> bool:
    text = row.fields.get("input")
    return "label" in row.fields and isinstance(text, str) and SHEPHERD_TAG in text and "Step 1:" in text


def read_math_shepherd(row: Row) -> Solution:
    """Read a Math-Shepherd row, whose `label` is its `input` with a + or a - in place of each tag."""
    text, marked = (as_text(row.fields[name], name) for name in ("input", "label"))
    row.used |= dict.fromkeys(("input", "label"))
    pieces = text.split(SHEPHERD_TAG)[:-1]
    labels = []
    position = 0
    for piece in pieces:
        if not marked.startswith((f"{piece}+", f"{piece}-"), position):
            raise BadField("label", f"should repeat input with + or - in place of each {SHEPHERD_TAG}")
        position += len(piece) + 1
        labels.append(marked[position - 1] == "+")
    question, opening, first = pieces[0].partition("Step 1:")
    steps = [piece.strip() for piece in (opening + first, *pieces[1:])]
    return _solution([{"role": "user", "content": question.strip()}], steps, labels)


def outcome_labels_error() -> BadField:
    return BadField(
        "the record",
        "has whole-solution labels, which say nothing of the steps, so no stage can use it as it is",
        "Use step labels, or pick fields for another stage with --columns.",
    )


def _step_taken(step: Fields) -> tuple[dict[str, Any], bool]:
    """Return the completion that a PRM800K step continues with, and whether the labeler stopped there.

    If none was chosen or written, the first completion is the solution's own, and the labeler stopped.
    """
    options = [as_fields(option, "completions") for option in as_list(step.get("completions"), "completions")]
    chosen = step.get("chosen_completion")
    written = step.get("human_completion")
    if chosen is not None:
        if chosen not in range(len(options)):
            raise BadField("chosen_completion", f"is {chosen!r}, but the step has {plural(len(options), 'completion')}")
        return options[int(chosen)], False
    if written:
        return {"text": written.get("text") if isinstance(written, dict) else written, "rating": 1}, False
    return options[0] if options else {}, True


def _solution(prompt: list[Message], steps: list[str], labels: list[bool]) -> Solution:
    if not any(map(str.strip, steps)):
        raise SkipRecord("no labeled step")
    return Solution(prompt, steps, labels)
