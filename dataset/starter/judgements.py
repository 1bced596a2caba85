"""Generate preference pairs, sums with labeled steps, and problems for reinforcement learning."""

from collections.abc import Callable
from random import Random

from . import questions
from .questions import STEPS_TEMPLATES, Question, random_sum, solve_in_steps
from .world import COLORS, NAMES, PLACES, TOPICS

ERROR_RATE = 0.35  # The share of steps with a mistake.
ANSWER_CATEGORIES = [COLORS, NAMES, PLACES, *(sorted(set(topic.facts.values())) for topic in TOPICS)]


def pair(rng: Random, held_out: bool = False) -> dict[str, object]:
    kinds = [questions.fact, questions.reading, questions.question_before_text, questions.question_before_text]
    question = questions.draw(rng, rng.choice(kinds), held_out)
    return {"prompt": question.text, "chosen": question.reply, "rejected": wrong_reply(question, rng)}


def wrong_reply(question: Question, rng: Random) -> str:
    """Return a reply with another answer of the same category, or the reply to another question."""
    if question.off_topic_reply and rng.random() < 0.5:
        return question.off_topic_reply
    category = next(answers for answers in ANSWER_CATEGORIES if question.answer in answers)
    before, answer, after = question.reply.rpartition(str(question.answer))
    return before + rng.choice([other for other in category if other != answer]) + after


def solution(rng: Random, held_out: bool = False) -> dict[str, object]:
    problem = random_sum(rng)
    while questions.is_held_out(str(problem)) != held_out:
        problem = random_sum(rng)
    steps, labels = solve_in_steps(problem, rng, ERROR_RATE)
    return {"prompt": rng.choice(STEPS_TEMPLATES).format(problem), "completions": steps, "labels": labels}


def problem(rng: Random, kind: Callable[[Random], Question]) -> dict[str, object]:
    return questions.draw(rng, kind).as_problem
