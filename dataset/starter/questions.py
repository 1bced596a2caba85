"""Generate questions with their replies. One question in eight is held out of training, for evaluation."""

import operator
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat
from random import Random
from typing import NamedTuple

from .stories import scene, story
from .world import ANIMALS, TOPICS


@dataclass(frozen=True)
class Question:
    text: str
    reply: str
    answer: str | None = None  # The word or number that a correct reply must contain.
    reasoning: str = "I can answer this directly."
    expression: str | None = None  # What to give the calculator.
    split_key: str | None = None  # What decides whether it is held out, where that is not the whole text.
    off_topic_reply: str | None = None  # A true reply to another question about the same text.
    worked_reply: str | None = None  # A correct reply that shows its steps and does not use the calculator.

    @property
    def as_problem(self) -> dict[str, object]:
        """The question as an RL problem. A number is checked at a reply's end, but words must be the whole reply."""
        return {"question": self.text, "answer": self.reply if str(self.answer).isalpha() else self.answer}

    @property
    def is_held_out(self) -> bool:
        return self.answer is not None and is_held_out(self.split_key or self.text)


def is_held_out(text: str) -> bool:
    """Decide from the words and operators alone, so that no other spelling of a held-out question is trained on."""
    return zlib.crc32(" ".join(re.findall(r"\w+|[-+*/×÷]", text.lower())).encode()) % 8 == 0


def draw(rng: Random, kind: Callable[[Random], Question], held_out: bool = False) -> Question:
    """Return a question of this kind from one side of the split."""
    return next(question for question in map(kind, repeat(rng)) if question.is_held_out == held_out)


def fact(rng: Random) -> Question:
    (topic,) = rng.choices(TOPICS, [len(topic.facts) for topic in TOPICS])
    subject, answer = rng.choice(list(topic.facts.items()))
    return Question(
        rng.choice(topic.questions).format(subject),
        topic.statement.format(subject, answer),
        answer,
        "This is a fact that I know.",
    )


def reading(rng: Random) -> Question:
    """Return a reading comprehension question: a sentence, followed by a question about it."""
    sentence, readings = scene(rng)
    asked, reply, answer = rng.choice(readings)
    return Question(f"{sentence} {asked}", reply, answer, "The answer is in the text.")


def remark(rng: Random) -> Question:
    """Return a sentence with no question. The reply usually names the owner; the rarer replies let RL explore."""
    sentence, readings = scene(rng)
    return Question(sentence, rng.choices(readings, [1, 1, 6])[0].reply, reasoning="There is no question.")


def question_before_text(rng: Random) -> Question:
    """Return a question that comes before its sentence, which is the task that GRPO and PPO learn.

    SFT shows a question only after its sentence, so the tuned model overlooks this one and just makes a remark.
    Color and place are asked for equally often, or GRPO would settle on the commoner reply and stop trying the other.
    """
    sentence, (color, place, owner) = scene(rng)
    (asked, reply, answer), other = rng.sample([color, place], 2)
    return Question(f"{asked} {sentence}", reply, answer, off_topic_reply=rng.choice([other, owner]).reply)


OPERATIONS: dict[str, tuple[Callable[[float, float], float], list[str]]] = {
    "+": (operator.add, ["{a} + {b}", "{a}+{b}", "{a} plus {b}", "the sum of {a} and {b}", "Add {a} and {b}."]),
    "-": (operator.sub, ["{a} - {b}", "{a}-{b}", "{a} minus {b}", "{a} take away {b}", "Subtract {b} from {a}."]),
    "*": (
        operator.mul,
        [
            "{a} * {b}",
            "{a}*{b}",
            "{a} times {b}",
            "{a} x {b}",
            "{a} × {b}",
            "{a} multiplied by {b}",
            "the product of {a} and {b}",
            "Multiply {a} by {b}.",
        ],
    ),
    "/": (operator.truediv, ["{a} / {b}", "{a}/{b}", "{a} divided by {b}", "{a} ÷ {b}", "Divide {a} by {b}."]),
}
PROMPT_TEMPLATES = [
    "What is {}?",
    "What is {}?",
    "What's {}?",
    "Calculate {}.",
    "How much is {}?",
    "Compute {}.",
    "Please work out {}.",
    "Can you tell me {}?",
    "{}",
    "{} = ?",
]


def arithmetic(rng: Random) -> Question:
    sign = rng.choice(list(OPERATIONS))
    compute, phrases = OPERATIONS[sign]
    a = _number(rng)
    b = _number(rng)
    if sign == "/" and rng.random() < 0.6 and isinstance(a * b, int) and a * b < 1e6:
        a *= b
    phrase = rng.choice(phrases).format(a=a, b=b)
    result = f"{compute(a, b):.10g}"
    text = phrase if phrase.endswith(".") else rng.choice(PROMPT_TEMPLATES).format(phrase)
    return Question(text, f"The answer is {result}.", result, "This needs the calculator.", f"{a} {sign} {b}")


def page_of_sums(rng: Random) -> str:
    """Return arithmetic as pretraining text. Copying digits is learned abruptly, and from SFT alone often too late."""
    sums = (draw(rng, arithmetic) for _ in range(4))
    return "\n".join(f"{q.text} {q.expression} = {q.answer}. {q.reply}" for q in sums)


def _number(rng: Random) -> float:
    digits = rng.choice([1, 2, 2, 3, 3, 3, 4, 4, 5])
    whole = rng.randrange(10 ** (digits - 1), 10**digits)
    return whole / rng.choice([10, 100]) if whole % 10 and rng.random() < 0.08 else whole


MAX_TOTAL = 19  # No running total of a sum exceeds this.
STEPS_TEMPLATES = ["Work it out in steps: {}", "Show your steps: {}", "Step by step: {}"]


class Sum(NamedTuple):
    start: int
    terms: list[int]

    def __str__(self) -> str:
        return " ".join([str(self.start), *(f"- {-term}" if term < 0 else f"+ {term}" for term in self.terms)])

    @property
    def total(self) -> int:
        return self.start + sum(self.terms)


def random_sum(rng: Random) -> Sum:
    drawn = Sum(rng.randint(1, MAX_TOTAL), [])
    for _ in range(rng.randint(3, 4)):
        allowed = [term for term in range(-9, 10) if term and 0 <= drawn.total + term <= MAX_TOTAL]
        drawn.terms.append(rng.choice(allowed))
    return drawn


def solve_in_steps(problem: Sum, rng: Random, error_rate: float = 0) -> tuple[list[str], list[bool]]:
    """Return the steps, and whether each is correct.

    A wrong step writes some other number. A later step that follows from that number counts as correct.
    """
    steps = []
    labels = []
    total = problem.start
    for term in [*problem.terms, 0]:
        right = total + term
        is_wrong = rng.random() < error_rate
        written = rng.choice([number for number in range(MAX_TOTAL + 1) if number != right]) if is_wrong else right
        steps.append(f"{Sum(total, [term])} = {written}" if term else f"The answer is {written}.")
        labels.append(not is_wrong)
        total = written
    return steps, labels


def step_by_step(rng: Random) -> Question:
    """Return a sum worked without the calculator. SFT has few of these, so later stages can still improve."""
    problem = random_sum(rng)
    text = rng.choice(STEPS_TEMPLATES).format(problem)
    steps, _ = solve_in_steps(problem, rng)
    return Question(text, "\n".join(steps), str(problem.total), "One step at a time.", split_key=str(problem))


def calculation(rng: Random) -> Question:
    """Return a calculation with three numbers. SFT mostly shows it worked in steps, which so small a model fails at."""
    a, b, c = (rng.randint(2, rng.choice([9, 99, 999])) for _ in range(3))
    first, second = rng.choices("+-*", k=2)
    apply_first = OPERATIONS[first][0]
    apply_second = OPERATIONS[second][0]
    if second == "*":
        part = apply_second(b, c)
        result = apply_first(a, part)
        steps = f"{b} * {c} = {part}\n{a} {first} {part} = {result}"
    else:
        part = apply_first(a, b)
        result = apply_second(part, c)
        steps = f"{a} {first} {b} = {part}\n{part} {second} {c} = {result}"
    expression = f"{a} {first} {b} {second} {c}"
    reply = f"The answer is {result}."
    return Question(
        text=rng.choice(PROMPT_TEMPLATES).format(expression),
        reply=reply,
        answer=str(result),
        reasoning="One step at a time.",
        expression=expression,
        split_key=expression,
        worked_reply=f"{steps}\n{reply}",
    )


def story_request(rng: Random) -> Question:
    animal = rng.choice([*ANIMALS, None, None, None])
    about = f" about {'an' if animal == 'owl' else 'a'} {animal}" if animal else ""
    asking = rng.choice(
        ["Tell me a story{}.", "Write a short story{}.", "Can you tell me a story{}?", "I want a story{}."]
    )
    return Question(asking.format(about), story(rng, animal), reasoning="I will make up a story.")


SMALL_TALK = {
    "Hello! How can I help?": ["Hello!", "Hi!", "Hi there!", "Hey!", "Good morning!", "Good evening.", "Hello there."],
    "I am well, thank you. How can I help?": [
        "How are you?",
        "Hello, how are you?",
        "How are you today?",
        "How is it going?",
    ],
    "I am Kindling, a tiny language model trained on this computer.": [
        "Who are you?",
        "What is your name?",
        "What's your name?",
        "What are you?",
        "Who made you?",
        "Introduce yourself.",
    ],
    "I know some capitals, opposites, days and animals. I can also tell a story and use a calculator.": [
        "What can you do?",
        "What do you know?",
        "Help!",
        "What can I ask you?",
    ],
    "You are welcome!": ["Thanks!", "Thank you.", "Thank you very much!", "Great, thanks."],
    "Goodbye!": ["Bye!", "Goodbye.", "See you later.", "Good night."],
}


def small_talk(rng: Random) -> Question:
    reply = rng.choice(list(SMALL_TALK))
    return Question(rng.choice(SMALL_TALK[reply]), reply)


UNKNOWN_TEMPLATES = [
    "What is {}?", "Who invented {}?", "Explain {}.", "Tell me about {}.", "How does {} work?", "Why do we need {}?",
    "Write a poem about {}.",
    "Where can I find {}?", "How do I make {}?", "What is the capital of {}?", "Do you like {}?", "I love {}.",
]  # fmt: skip
UNKNOWN_SUBJECTS = (
    "gravity music Python history money science football electricity love bread coffee time space physics".split()
)


def unknown(rng: Random) -> Question:
    """Return a question that the model should decline. Made-up words stand for all that it has never seen."""
    made_up = "".join(rng.choice("bcdfghjklmnprstvwz") + rng.choice("aeiouy") for _ in range(rng.randint(2, 4)))
    subject = rng.choice([rng.choice(UNKNOWN_SUBJECTS), made_up, made_up.title(), f"the {made_up}"])
    reply = "I don't know about that. I am a tiny model, and I have read very little."
    return Question(rng.choice(UNKNOWN_TEMPLATES).format(subject), reply, reasoning="I have not learnt this.")
