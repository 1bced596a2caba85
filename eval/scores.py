"""Score whole replies with a reward model, and the steps of a solution with a process reward model."""

from collections.abc import Sequence
from itertools import groupby

from ..dataset.labeled import classification_group, steps_group
from ..dataset.records import Solution
from ..dataset.tokenizing import tokenize_record
from ..model.forward import forward_in_batches, labeled_scores
from ..model.language_model import LanguageModel
from ..text.messages import Message
from ..text.renderer import Renderer

Replies = Sequence[tuple[list[Message], str]]  # Each item is a prompt and a reply to it.


def score_replies(model: LanguageModel, replies: Replies) -> list[float]:
    """Return a reward model's score for each reply.

    Consecutive replies to the same prompt share its computation. A conversation that is longer than the context is
    truncated on the left.
    """
    renderer = Renderer(model.tokenizer)
    groups = []
    for prompt, group in groupby(replies, key=lambda pair: pair[0]):
        sequences = [renderer.encode_chat([*prompt, {"role": "assistant", "content": reply}]) for _, reply in group]
        groups.append(classification_group([ids[-model.context :] for ids in sequences], renderer))
    return forward_in_batches(model, groups, labeled_scores).tolist()


def split_steps(reply: str) -> list[str]:
    """Split a reply into steps, one for each line that is not blank."""
    return [line for line in reply.splitlines() if line.strip()]


def score_steps(model: LanguageModel, solutions: Sequence[tuple[list[Message], list[str]]]) -> list[list[float]]:
    """Return, for each solution, the probability that each step is correct. Steps past the context get 0."""
    renderer = Renderer(model.tokenizer)
    groups = []
    steps_in_context = []
    for prompt, steps in solutions:
        # Every step is labeled as correct, only to mark the token where it ends.
        record = tokenize_record(Solution(prompt, steps, [True] * len(steps)), renderer)[0]
        count = sum(record.loss_mask[: model.context])
        steps_in_context.append(count)
        if count:
            groups.append(steps_group(record, model.context))
    per_solution = forward_in_batches(model, groups, labeled_scores).sigmoid().split(steps_in_context)
    return [
        probs.tolist() + [0.0] * (len(steps) - len(probs))
        for probs, (_, steps) in zip(per_solution, solutions, strict=True)
    ]
