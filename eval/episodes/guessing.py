"""An environment of several turns: find a number from the hints "higher" and "lower"."""

import re
from random import Random

NUMBERS = 12
GUESSES = 4  # Halving the range always wins, and guessing blindly wins one game in three.


class Guessing:
    """A win earns 1. A reply with no number, or with several, loses at once."""

    def reset(self, seed: int) -> str:
        rng = Random(seed)
        low = rng.randint(1, 100 - NUMBERS)
        self.secret, self.guesses_left = low + rng.randrange(NUMBERS), GUESSES
        return f"Guess my number. It is from {low} to {low + NUMBERS - 1}. Reply with only your guess."

    def step(self, reply: str) -> tuple[str, float, bool]:
        guesses = re.findall(r"\d{1,9}", reply)
        if len(guesses) != 1:
            return "", 0, True
        guess = int(guesses[0])
        self.guesses_left -= 1
        hint = f"It is {'higher' if self.secret > guess else 'lower'} than {guess}."
        return hint, guess == self.secret, guess == self.secret or not self.guesses_left
