"""Evaluate on problems with known answers: pass@k, and best-of-N with a process reward model (PRM)."""

from collections.abc import Sequence
from statistics import fmean

from ..chat.conversation import Assistant, Exchange
from ..dataset.records import Problem
from ..model.language_model import LanguageModel
from .answers import matches_answers
from .reward_model import score_steps, split_steps
from .statistics import Score, pass_at_k, proportion


def measure_math(
    assistant: Assistant, problems: Sequence[Problem], num_samples: int, prm: LanguageModel | None
) -> Score:
    """Sample `num_samples` answers to each problem and return pass@1, with the other metrics as extras."""
    answers = assistant.answer_all([problem.prompt for problem in problems for _ in range(num_samples)])
    groups = [answers[start : start + num_samples] for start in range(0, len(answers), num_samples)]
    correct = [  # [problems, num_samples]
        [answer.finished and matches_answers(answer.text, problem.answers, problem.question) for answer in group]
        for problem, group in zip(problems, groups, strict=True)
    ]

    extras = {}
    powers_of_two = {2**exponent for exponent in range(num_samples.bit_length())}
    for k in sorted(powers_of_two | {num_samples}):
        extras[f"pass@{k}"] = fmean(pass_at_k(k, num_samples, sum(row)) for row in correct)
    if prm:
        best = [_best_of_n(prm, problem, group) for problem, group in zip(problems, groups, strict=True)]
        extras[f"best_of_{num_samples}"] = fmean(row[index] for row, index in zip(correct, best, strict=True))
    if assistant.toolbox.names:
        extras["used_tools"] = fmean(any(turn["role"] == "tool" for turn in answer.messages) for answer in answers)
    extras["cut_off"] = fmean(not answer.finished for answer in answers)
    return proportion("pass@1", [fmean(row) for row in correct], **extras)


def _best_of_n(prm: LanguageModel, problem: Problem, group: Sequence[Exchange]) -> int:
    """Return the index of the answer whose weakest step scores highest. Finished answers beat truncated ones."""
    solutions = []
    for answer in group:
        text = "\n".join(turn["content"] for turn in answer.messages if turn["role"] == "assistant")
        solutions.append((problem.prompt, split_steps(text)))
    step_scores = score_steps(prm, solutions)
    return max(range(len(group)), key=lambda index: (group[index].finished, min(step_scores[index], default=0)))
