"""Choose the next token from the logits."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ...base.settings import Settings, setting
from ...device.capabilities import capabilities
from ...formats.lineage import Lineage

FEWEST_SORTED = 64  # Sorting fewer tokens than this saves no time.


@dataclass(frozen=True, kw_only=True)
class Sampling(Settings):
    TITLE = "Sampling"

    max_new_tokens: int = setting(512, "the maximum length of a reply, in tokens", least=1)
    temperature: float = setting(0.7, "higher is more varied; 0 always takes the likeliest token", least=0)
    top_k: int = setting(0, "choose among only this many tokens; 0 is no limit", least=0)
    top_p: float = setting(0.9, "choose among the likeliest tokens that make up this probability", above=0, most=1)
    min_p: float = setting(0.0, "leave out tokens less likely than this fraction of the likeliest", least=0, most=1)
    repetition_penalty: float = setting(1.0, "above 1, makes tokens seen before less likely", above=0)
    presence_penalty: float = setting(0.0, "lowers the logit of each token that the reply has used", least=-2, most=2)
    frequency_penalty: float = setting(0.0, "lowers that logit again for every use", least=-2, most=2)
    seed: int | None = setting(None, "the same seed gives the same reply; random by default")

    def for_model(self, lineage: Lineage) -> Self:
        """Return the settings for this model. One that gives exact answers is greedy, unless a temperature is given."""
        return replace(self, temperature=0.0) if lineage.is_greedy and "temperature" not in self.given() else self


def next_tokens(logits: Tensor, sampling: Sampling, draws: Tensor | None, seen: Tensor | None = None) -> Tensor:
    """Choose one token for each row of the float32 `logits`.

    `draws` holds a uniform number from [0, 1) for each row, which picks a point on the cumulative distribution.
    `torch.multinomial` would share one random stream among all rows, and on MPS it has returned tokens of probability
    zero. `seen` holds each row's tokens so far, for the repetition penalty.
    """
    if seen is not None:
        logits = penalize_repeats(logits, seen, sampling.repetition_penalty)
    if sampling.temperature == 0:
        return logits.argmax(dim=-1)
    assert draws is not None
    if sampling.top_k == 0 and sampling.top_p == 1:  # Nothing has to be sorted.
        probabilities = _scale_logits(logits, sampling.temperature).softmax(dim=-1)
        return _pick(_drop_unlikely(probabilities, sampling.min_p), draws).squeeze(1)
    probabilities, tokens = distribution(logits, sampling)
    return tokens.gather(1, _pick(probabilities, draws)).squeeze(1)


def sampled_log_probs(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """Return the tokens' log-probabilities at this temperature, without top-k or top-p. Temperature 0 counts as 1."""
    return _scale_logits(logits, temperature or 1).log_softmax(dim=-1).gather(1, tokens[:, None]).squeeze(1)


def distribution(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Return the probabilities after temperature, top-k, top-p (Holtzman et al. 2020) and min-p, and their tokens.

    The likeliest come first.
    """
    if sampling.top_k or capabilities(logits.device).accelerator:
        best, tokens = logits.topk(min(sampling.top_k or logits.size(-1), logits.size(-1)))
        probabilities = _scale_logits(best, sampling.temperature).softmax(dim=-1)
    else:
        probabilities, tokens = _top_p_candidates(logits, sampling)
    if sampling.top_p < 1:
        is_enough = probabilities.cumsum(dim=-1)[:, :-1] >= sampling.top_p  # The token after each of these is cut off.
        probabilities[:, 1:].masked_fill_(is_enough, 0)
    elif not sampling.min_p:
        return probabilities, tokens
    probabilities = _drop_unlikely(probabilities, sampling.min_p)
    return probabilities / probabilities.sum(dim=-1, keepdim=True), tokens


def penalize_repeats(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Lower the logit of each token in `seen` [rows, tokens], whatever its sign (Keskar et al. 2019)."""
    repeated = logits.gather(1, seen)
    return logits.scatter(1, seen, torch.where(repeated > 0, repeated / penalty, repeated * penalty))


def _top_p_candidates(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Sort only the tokens that top-p could keep. On a CPU, sorting them all takes a fifth of a small model's step.

    The tokens whose probability is below (1 - top_p) / vocabulary have less than 1 - top_p together, so none is kept.
    """
    vocab_size = logits.size(-1)
    probabilities = _scale_logits(logits, sampling.temperature).softmax(dim=-1)
    count = int((probabilities >= (1 - sampling.top_p) / vocab_size).sum(dim=-1).max())
    tokens = logits.topk(min(max(count, FEWEST_SORTED), vocab_size)).indices
    return probabilities.gather(1, tokens), tokens


def _drop_unlikely(probabilities: Tensor, min_p: float) -> Tensor:
    """Set each probability below `min_p` times its row's largest to 0 (Nguyen et al. 2024). Nothing is renormalized."""
    if not min_p:
        return probabilities
    return probabilities.masked_fill(probabilities < min_p * probabilities.amax(dim=-1, keepdim=True), 0)


def _scale_logits(logits: Tensor, temperature: float) -> Tensor:
    """Divide by the temperature. The maximum is subtracted first, so that a tiny temperature cannot overflow."""
    if temperature == 1:
        return logits
    return (logits - logits.amax(dim=-1, keepdim=True)) / min(max(temperature, 1e-30), 1e30)


def _pick(probabilities: Tensor, draws: Tensor) -> Tensor:
    """Return the index that each draw lands on. Where rounding lands on an impossible token, take the likeliest."""
    cumulative = probabilities.cumsum(dim=-1)
    points = draws.unsqueeze(1) * cumulative[:, -1:]
    indices = torch.searchsorted(cumulative, points, right=True).clamp(max=cumulative.size(-1) - 1)
    return indices.where(probabilities.gather(1, indices) > 0, probabilities.argmax(dim=-1, keepdim=True))
