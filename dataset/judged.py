"""Pairs and step-labelled solutions, from the token cache to trees. What lies past a row's length is cut."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch

from ..model.loss import IGNORED
from ..model.renderer import Renderer
from .encoding import TRAINED, WORSE, Encoded
from .packing import Part
from .trees import Branch, Tree, continuations


def record_at(part: Part, place: int) -> Encoded:
    entry = part.tokens.index[part.numbers[place]]
    where = slice(entry["start"], entry["start"] + entry["length"])
    return Encoded(
        part.tokens.ids[where].tolist(), part.tokens.marks[where].tobytes(), int(entry["lead"]), int(entry["reach"])
    )


def all_records(part: Part) -> list[Encoded]:
    return [record_at(part, place) for place in range(len(part))]


def replies_tree(pair: Encoded, length: int) -> Tree:
    """For the likelihood of the chosen reply, and of the rejected one."""
    return continuations(pair.ids[: pair.lead], _sides(pair, length))


def endings_tree(pair: Encoded, length: int, renderer: Renderer) -> Tree:
    """For a score of each side."""
    start = pair.ids[: pair.lead]
    return scored_tree([[*start, *side.ids, *renderer.closing] for side in _sides(pair, length)], renderer)


def scored_tree(texts: Sequence[list[int]], renderer: Renderer) -> Tree:
    """For a score of each text, where transformers reads it: at its last token that is not the padding one."""
    for ids in texts:
        while len(ids) > 1 and ids[-1] == renderer.tokenizer.role_id("pad"):
            ids.pop()
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, zip(*(ids[:-1] for ids in texts), strict=False))))
    return Tree(texts[0][:shared], [Branch(ids[shared:], [IGNORED] * (len(ids) - shared - 1) + [0]) for ids in texts])


def steps_tree(solution: Encoded, length: int) -> Tree:
    """1 at the end of a right step, and 0 at the end of a wrong one."""
    labels = [int(mark == TRAINED) if mark else IGNORED for mark in solution.marks[:length]]
    return Tree([], [Branch(solution.ids[:length], labels)])


def _sides(pair: Encoded, length: int) -> Sequence[Branch]:
    ids, marks = np.array(pair.ids[pair.lead :]), np.frombuffer(pair.marks[pair.lead :], np.uint8)
    labels, room = np.where(marks & TRAINED, ids, IGNORED), length - pair.lead
    return [Branch(ids[side][:room].tolist(), labels[side][:room].tolist()) for side in (marks < WORSE, marks >= WORSE)]


def step_labels(solutions: Sequence[Encoded], length: int) -> torch.Tensor:
    """Those of `steps_tree`, end to end."""
    return torch.tensor([int(mark == TRAINED) for solution in solutions for mark in solution.marks[:length] if mark])
