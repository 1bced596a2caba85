"""Guess a reply's next tokens, so that one forward pass can check several of them (prompt lookup; Saxena 2023).

Every token is still sampled from the model's own logits, with the random number that it would have had. A guess is
kept only if it is that token, so guessing changes no text.
"""

from itertools import cycle, islice

import numpy as np

from .completion import Completion
from .constraints import Grammar

LONGEST_MATCH = 6
GUESSES_PER_MATCHED_TOKEN = 3


def draft(completion: Completion, most: int) -> list[int]:
    """Return up to `most` tokens: what came after the same tokens earlier, and what a grammar forces in between."""
    if most < 1:
        return []
    ids = completion.prompt + completion.ids
    if not isinstance(completion.constraint, Grammar):
        return _continuation(ids)[:most]
    ids = completion.constraint.example + ids
    ahead, guesses = completion.constraint.start(), list[int]()
    while len(guesses) < most:
        copied = [] if (forced := ahead.forced_tokens()) else _continuation(ids + guesses)[:most]
        tokens = forced or ahead.accepted(copied)
        guesses += tokens
        if not tokens or tokens == copied:  # Where the grammar ends a copy early, it may go on by itself.
            break
        for token in tokens:
            ahead.advance(token)
    return guesses[:most]


def _continuation(ids: list[int]) -> list[int]:
    """Find the longest end of `ids` that occurs before, and return what followed it the last time."""
    tokens, matched = np.array(ids), 0
    ends = np.arange(1, len(ids))  # Where an earlier occurrence may end.
    while matched < min(LONGEST_MATCH, len(ids)):
        longer = ends[(ends > matched) & (tokens[ends - 1 - matched] == ids[-1 - matched])]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    return list(islice(cycle(ids[ends[-1] :]), GUESSES_PER_MATCHED_TOKEN * matched)) if matched else []
