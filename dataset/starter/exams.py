"""Generate the evaluation sets. None of their questions is in the generated training data."""

from collections.abc import Callable, Iterator
from random import Random

from ...text.messages import CALCULATOR
from . import judgements, questions
from .conversations import exchange
from .questions import Question
from .stories import document

EVAL_SET_SIZE = 200
Rows = Iterator[dict[str, object]]


def quiz(kind: Callable[[Random], Question], count: int | None = None) -> list[Question]:
    """Return up to `count` distinct held-out questions of one kind."""
    count = count or EVAL_SET_SIZE
    rng = Random(3)
    found = {}
    for _ in range(100 * count):
        if (question := kind(rng)).is_held_out:
            found[question.text] = question
        if len(found) == count:
            break
    return list(found.values())


def text(rng: Random) -> Rows:
    return ({"text": document(rng)} for _ in range(EVAL_SET_SIZE))


def choices(rng: Random) -> Rows:
    for question in quiz(questions.fact):
        options = list(dict.fromkeys([question.reply, *(judgements.wrong_reply(question, rng) for _ in range(3))]))
        rng.shuffle(options)
        yield {"question": question.text, "choices": options, "gold": options.index(question.reply)}


def problems(rng: Random) -> Rows:
    return (question.as_problem for question in quiz(questions.step_by_step))


def readings(rng: Random) -> Rows:
    return (question.as_problem for question in quiz(questions.question_before_text))


def calculations(rng: Random) -> Rows:
    return (question.as_problem for question in quiz(questions.calculation))


def tool_calls(rng: Random) -> Rows:
    for question in quiz(questions.arithmetic):
        yield {"messages": exchange(rng, question, has_calculator=True), "tools": [CALCULATOR]}


def pairs(rng: Random) -> Rows:
    return (judgements.pair(rng, held_out=True) for _ in range(EVAL_SET_SIZE))


def solutions(rng: Random) -> Rows:
    return (judgements.solution(rng, held_out=True) for _ in range(EVAL_SET_SIZE))
