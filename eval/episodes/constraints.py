"""An environment of one turn: answer a question rightly, in a form that a program can check."""

import re
from collections.abc import Callable
from random import Random

from ..answers import holds_answer

RULES: dict[str, Callable[[str], bool]] = {
    "Use at most five words.": lambda reply: len(reply.split()) <= 5,
    "Use only lowercase letters.": str.islower,
    "Use only capital letters.": str.isupper,
    "Put your whole reply in double quotes.": lambda reply: len(reply) > 2 and reply[0] == reply[-1] == '"',
    'Begin your reply with "Answer:".': lambda reply: reply.startswith("Answer:"),
    "End your reply with an exclamation mark.": lambda reply: reply.endswith("!"),
}


class Constraints:
    """A reply that is both right and obedient earns 1, and one that is only one of them earns a quarter."""

    def reset(self, prompt: str, answers: list[str], seed: int) -> str:
        if not answers:
            raise ValueError("this row has no answer. Name its column, as in --columns answer=FIELD")
        self.answers, self.rule = answers, Random(seed).choice(list(RULES))
        # A reply may repeat the question freely, but not a passage before it that holds the answer.
        self.question = " ".join(part for part in re.findall(r"[^.!?\n]+.?", prompt) if part.endswith("?"))
        return f"\n{self.rule}"

    def step(self, reply: str) -> tuple[str, float, bool]:
        is_right = all(holds_answer(reply, answer, self.question) for answer in self.answers)
        obeys = RULES[self.rule](reply.strip())
        return "", 1 if is_right and obeys else (is_right + obeys) / 4, True
