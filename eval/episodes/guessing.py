"""An environment of several turns: find a number from the hints "higher" and "lower"."""

import re
from random import Random

NUMBERS = 12
GUESSES = 4  # Halving the range always wins, and guessing blindly wins one game in three.


class Guessing:
    """A win earns 1, and a loss up to a half, by the share of numbers that it ruled out.

    A reply with no number, or with several, earns nothing and ends the game.
    """

    def reset(self, seed: int) -> str:
        rng = Random(seed)
        low = rng.randint(1, 100 - NUMBERS)
        self.possible = list(range(low, low + NUMBERS))
        self.secret, self.guesses_left = rng.choice(self.possible), GUESSES
        return f"Guess my number. It is from {low} to {low + NUMBERS - 1}. Reply with only your guess."

    def step(self, reply: str) -> tuple[str, float, bool]:
        guesses = re.findall(r"\d{1,9}", reply)
        if len(guesses) != 1:
            return "", 0, True
        guess = int(guesses[0])
        if guess == self.secret:
            return "", 1, True
        is_higher = self.secret > guess
        self.possible = [number for number in self.possible if (number > guess if is_higher else number < guess)]
        self.guesses_left -= 1
        if not self.guesses_left:
            return "", (1 - len(self.possible) / NUMBERS) / 2, True
        return f"It is {'higher' if is_higher else 'lower'} than {guess}.", 0, False
