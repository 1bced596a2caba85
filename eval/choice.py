"""Score multiple-choice questions by likelihood, zero-shot, as lm-evaluation-harness does (Gao et al. 2023).

`acc` picks the choice with the highest log-probability. `acc_norm` first divides each by its length in characters.
"""

from collections.abc import Sequence
from statistics import fmean

import torch

from ..base.errors import UserError
from ..dataset.records import Choice
from ..model.batching.shared_prefix import LabeledCompletion, PrefixGroup, next_token_group
from ..model.forward import completion_log_probs, forward_in_batches
from ..model.language_model import LanguageModel
from .statistics import Score, proportion


def measure_choices(model: LanguageModel, questions: Sequence[Choice]) -> Score:
    log_probs = forward_in_batches(
        model, [_prefix_group(model, question) for question in questions], completion_log_probs
    )
    per_question = log_probs.split([len(question.choices) for question in questions])
    correct = []
    correct_norm = []
    for question, choice_log_probs in zip(questions, per_question, strict=True):
        lengths = torch.tensor([len(choice) for choice in question.choices])
        correct.append(int(choice_log_probs.argmax()) == question.gold)
        correct_norm.append(int((choice_log_probs / lengths).argmax()) == question.gold)
    return proportion("acc", correct, acc=fmean(correct), acc_norm=fmean(correct_norm))


def _prefix_group(model: LanguageModel, question: Choice) -> PrefixGroup:
    """Return the question as a shared prefix, with one completion for each choice.

    Each choice is tokenized together with the question, and takes the tokens past the question's own. A question
    that is too long is truncated on the left.
    """
    tokenizer = model.tokenizer
    texts = [question.prompt.rstrip(), *(f"{question.prompt} {choice}" for choice in question.choices)]
    prompt, *full_sequences = (tokenizer.start_of_text + ids for ids in tokenizer.encode_batch(texts))
    completions = [ids[len(prompt) :] for ids in full_sequences]
    max_prompt_len = model.context + 1 - max(map(len, completions))  # The last token is a label, but not an input.
    if max_prompt_len < 1 or not all(completions):
        raise UserError(f"A choice for {question.prompt[:60]!r} is empty, or is longer than the model's context.")
    return next_token_group(prompt[-max_prompt_len:], [LabeledCompletion(ids, ids) for ids in completions])
