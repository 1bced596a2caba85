"""What the two kinds of classifier say: a reward model of a reply, and a process reward model of each step."""

from collections.abc import Sequence

from ..dataset.encoding import encode_record
from ..dataset.judged import steps_tree
from ..dataset.records import Solution
from ..model.folder import LanguageModel
from ..model.messages import Message
from ..model.renderer import Renderer
from .branches import labelled_scores, measure_all


def split_steps(reply: str) -> list[str]:
    return [line for line in reply.splitlines() if line.strip()]


def score_steps(judge: LanguageModel, solutions: Sequence[tuple[list[Message], list[str]]]) -> list[list[float]]:
    """For each prompt and its steps, the probability that each step is right. One past the context gets 0."""
    renderer, wanted = Renderer(judge.tokenizer), [len(steps) for _, steps in solutions]
    records = [encode_record(Solution(prompt, steps, [True] * len(steps)), renderer)[0] for prompt, steps in solutions]
    counts = [sum(record.marks[: judge.context]) for record in records]
    trees = [steps_tree(record, judge.context) for record, count in zip(records, counts, strict=True) if count]
    scores = measure_all(judge, trees, labelled_scores).sigmoid().split(counts)
    return [own.tolist() + [0.0] * (steps - len(own)) for own, steps in zip(scores, wanted, strict=True)]
