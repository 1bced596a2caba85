"""An environment of one turn: answer a question rightly, in a form that a program can check."""

import re
from collections.abc import Callable
from random import Random

from ..answers import holds_answer, squad_f1

# Each gives 1 for a reply that obeys, and more the nearer that one comes. A small model rarely obeys by chance.
RULES: dict[str, Callable[[str], float]] = {
    "Use at most five words.": lambda reply: 5 / max(5, len(reply.split())),
    "Use only lowercase letters.": lambda reply: 1 / (1 + sum(map(str.isupper, reply))),
    "Use only capital letters.": lambda reply: 1 - sum(map(str.islower, reply)) / len(reply),
    "Use no punctuation.": lambda reply: 1 / (1 + len(re.findall(r"[^\w\s]", reply))),
    "Put your whole reply in double quotes.": lambda reply: (reply.startswith('"') + reply[1:].endswith('"')) / 2,
    'Begin your reply with "Answer:".': lambda reply: reply.startswith("Answer:"),
}


class Constraints:
    """A reply that is both right and obedient earns 1, and any other at most a half.

    Obedience only multiplies what the answer earns. If it were paid by itself, the model would learn to say one letter.
    """

    def reset(self, prompt: str, answers: list[str], seed: int) -> str:
        if not answers:
            raise ValueError("this row has no answer. Name its column, as in --columns answer=FIELD")
        self.answers, self.rule = answers, Random(seed).choice(list(RULES))
        # A reply may repeat the question freely, but not a passage before it that holds the answer.
        self.question = " ".join(part for part in re.findall(r"[^.!?\n]+.?", prompt) if part.endswith("?"))
        return f"\n{self.rule}"

    def step(self, reply: str) -> tuple[str, float, bool]:
        is_right = all(holds_answer(reply, answer, self.question) for answer in self.answers)
        obedience = RULES[self.rule](reply.strip()) if reply.strip() else 0
        rightness = 1 if is_right else min(squad_f1(reply, answer) for answer in self.answers) / 2
        return "", 1 if is_right and obedience == 1 else rightness * (1 + obedience) / 4, True
