"""Turn conversations, preference pairs and step-labeled solutions into model inputs, truncated at a sequence length."""

from collections.abc import Sequence

import numpy as np
import torch

from ..base.errors import UserError
from ..device.kernels.cross_entropy import IGNORED
from ..model.batching.shared_prefix import LabeledCompletion, PrefixGroup, next_token_group, sharing_prefix
from ..text.renderer import Renderer
from .records import Conversation
from .tokenizing import NEGATIVE, TRAINED, TokenizedRecord, tokenize_record


def next_token_sequence(conversation: Conversation, renderer: Renderer, seq_len: int) -> LabeledCompletion:
    """Return a conversation up to its last trained token. One that the chat template refuses has no labels."""
    try:
        return labeled_sequence(tokenize_record(conversation, renderer)[-1], seq_len)
    except UserError:
        return LabeledCompletion([], [])


def labeled_sequence(record: TokenizedRecord, seq_len: int) -> LabeledCompletion:
    ids, loss_mask, *_ = record
    end = max(1, len(loss_mask[:seq_len].rstrip(b"\0")))
    return LabeledCompletion(ids[: end - 1], [ids[index] if loss_mask[index] else IGNORED for index in range(1, end)])


def likelihood_group(pair: TokenizedRecord, seq_len: int) -> PrefixGroup:
    """Return the input that gives the log-probabilities of the chosen reply and of the rejected one."""
    return next_token_group(pair.ids[: pair.prompt_len], _chosen_and_rejected(pair, seq_len))


def reward_group(pair: TokenizedRecord, seq_len: int, renderer: Renderer) -> PrefixGroup:
    """Return the input that gives a reward model's scores for the chosen reply and for the rejected one."""
    prompt = pair.ids[: pair.prompt_len]
    sequences = [[*prompt, *reply.input_ids, *renderer.closing_ids] for reply in _chosen_and_rejected(pair, seq_len)]
    return classification_group(sequences, renderer)


def classification_group(sequences: Sequence[list[int]], renderer: Renderer) -> PrefixGroup:
    """Label each sequence where transformers reads its score, which is at its last token that is not padding."""
    for ids in sequences:
        while len(ids) > 1 and ids[-1] == renderer.tokenizer.role_id("pad"):
            ids.pop()
    return sharing_prefix([LabeledCompletion(ids, [IGNORED] * (len(ids) - 1) + [0]) for ids in sequences])


def steps_group(solution: TokenizedRecord, seq_len: int) -> PrefixGroup:
    """Return a solution with the label 1 at the end of each correct step, and 0 at the end of each wrong one."""
    labels = [int(mask == TRAINED) if mask else IGNORED for mask in solution.loss_mask[:seq_len]]
    return PrefixGroup([], [LabeledCompletion(solution.ids[:seq_len], labels)])


def step_labels(solutions: Sequence[TokenizedRecord], seq_len: int) -> torch.Tensor:
    """Return the labels that `steps_group` gives to these solutions' steps, concatenated."""
    masks = (mask for solution in solutions for mask in solution.loss_mask[:seq_len])
    return torch.tensor([int(mask == TRAINED) for mask in masks if mask])


def is_cut_alike(pair: TokenizedRecord, seq_len: int) -> bool:
    """Return whether both replies have some room, but differ only beyond it. Such a pair shows no preference."""
    chosen, rejected = _chosen_and_rejected(pair, seq_len)
    return pair.prompt_len < seq_len and chosen.input_ids == rejected.input_ids


def lost_tokens(loss_mask: np.ndarray, prompt_len: int, seq_len: int) -> int:
    """Return how many of a conversation's or a pair's trained tokens lie beyond the sequence length."""
    replies = loss_mask[prompt_len:]
    sides = (replies[replies < NEGATIVE], replies[replies >= NEGATIVE])
    return sum(int(np.count_nonzero(side[max(0, seq_len - prompt_len) :] & TRAINED)) for side in sides)


def _chosen_and_rejected(pair: TokenizedRecord, seq_len: int) -> list[LabeledCompletion]:
    ids = np.array(pair.ids[pair.prompt_len :])
    loss_mask = np.frombuffer(pair.loss_mask[pair.prompt_len :], np.uint8)
    labels = np.where(loss_mask & TRAINED, ids, IGNORED)
    max_len = seq_len - pair.prompt_len
    is_rejected = loss_mask >= NEGATIVE
    return [
        LabeledCompletion(ids[side][:max_len].tolist(), labels[side][:max_len].tolist())
        for side in (~is_rejected, is_rejected)
    ]
