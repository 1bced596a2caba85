"""From logits to the next token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class Sampling(Settings):
    max_new_tokens: int = setting(512, "the longest reply, in tokens", least=1)
    temperature: float = setting(0.7, "higher is more varied; 0 always takes the likeliest token", least=0)
    top_k: int = setting(0, "choose among only this many tokens; 0 is no limit", least=0)
    top_p: float = setting(0.9, "choose among the likeliest tokens that make up this probability", above=0, most=1)
    repetition_penalty: float = setting(1.0, "above 1, makes tokens seen before less likely", above=0)
    seed: int | None = setting(None, "the same seed gives the same reply; random by default")


def next_tokens(logits: Tensor, sampling: Sampling, seen: Sequence[Sequence[int]], draws: Sequence[float]) -> Tensor:
    """One token for each row of float32 `logits`, given the row's tokens so far and a uniform draw from [0, 1).

    The draw picks a point on the cumulative distribution. `torch.multinomial` would share one random stream among
    all rows, and on MPS it has returned tokens of probability zero.
    """
    if sampling.repetition_penalty != 1:
        logits = penalise_repeats(logits, seen, sampling.repetition_penalty)
    if sampling.temperature == 0:
        return logits.argmax(dim=-1)
    if sampling.top_k == 0 and sampling.top_p == 1:  # Nothing is cut off, so nothing has to be sorted.
        return _pick(_tempered(logits, sampling.temperature).softmax(dim=-1), draws).squeeze(1)
    probabilities, tokens = distribution(logits, sampling)
    return tokens.gather(1, _pick(probabilities, draws)).squeeze(1)


def token_log_probs(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """Of the distribution that is sampled from when nothing is cut off. A greedy choice is given that of the logits."""
    return _tempered(logits, temperature or 1).log_softmax(dim=-1).gather(1, tokens[:, None]).squeeze(1)


def distribution(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Probabilities after temperature, top-k and top-p (Holtzman et al. 2020), likeliest first, and their tokens."""
    best, tokens = logits.topk(min(sampling.top_k or logits.size(-1), logits.size(-1)))
    probabilities = _tempered(best, sampling.temperature).softmax(dim=-1)
    if sampling.top_p < 1:
        before = probabilities.cumsum(dim=-1) - probabilities
        probabilities = probabilities.masked_fill((before >= sampling.top_p) & (before > 0), 0)
    return probabilities / probabilities.sum(dim=-1, keepdim=True), tokens


def penalise_repeats(logits: Tensor, seen: Sequence[Sequence[int]], penalty: float) -> Tensor:
    """Keskar et al. 2019: move the logit of each token seen before away from being chosen, whatever its sign."""
    repeated = torch.zeros(logits.shape, dtype=torch.bool)
    for row, tokens in enumerate(seen):
        repeated[row, list(tokens)] = True
    return torch.where(repeated.to(logits.device), torch.where(logits > 0, logits / penalty, logits * penalty), logits)


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else (logits - logits.amax(dim=-1, keepdim=True)) / max(temperature, 1e-30)


def _pick(probabilities: Tensor, draws: Sequence[float]) -> Tensor:
    """Where rounding would land on an impossible token, the likeliest is taken."""
    cumulative = probabilities.cumsum(dim=-1)
    points = torch.tensor(draws, device=probabilities.device).unsqueeze(1) * cumulative[:, -1:]
    places = torch.searchsorted(cumulative, points, right=True).clamp(max=cumulative.size(-1) - 1)
    return places.where(probabilities.gather(1, places) > 0, probabilities.argmax(dim=-1, keepdim=True))
