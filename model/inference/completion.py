"""One sequence that is being generated, and what its caller asked for."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from ..language_model import LanguageModel
from .constraints import Constraint, Grammar
from .context import check_prompt
from .labels import LabelConstraint
from .log_probs import ScoredToken
from .sampling import Sampling
from .streaming import TextStream


@dataclass(frozen=True)
class TokenOptions:
    """The options that belong to one model's vocabulary, and so cannot be flags as those of `Sampling` are."""

    grammar: Grammar | LabelConstraint | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_log_probs: int | None = None  # Score each token, with this many of the likeliest. None scores nothing.


@dataclass(eq=False)
class Completion:
    """One sequence, which is filled in as it is generated."""

    prompt: list[int]
    sampling: Sampling
    rng: random.Random  # Each has its own, so that a seed gives the same text whatever else is in the batch.
    stream: TextStream
    options: TokenOptions = TokenOptions()
    constraint: Constraint | LabelConstraint | None = None  # Its place in the grammar of its options.
    ids: list[int] = field(default_factory=list)  # The sampled tokens, including the one that ended them.
    log_probs: list[float] = field(default_factory=list)  # One for each of `ids`, if the decoder records them.
    scored: list[ScoredToken] = field(default_factory=list)  # One for each of `ids`, if its options ask for them.
    text: str = ""
    latest: str = ""  # What the last step added to `text`.
    finish: Literal["stop", "length"] | None = None
    keep_cache: bool = False  # Whether it keeps its cache row after finishing, until it is removed or continued.
    cached: int = 0  # How many of its tokens the cache holds.
    reused: int = 0  # How many of its prompt's tokens were copied from another sequence, and not computed.
    checkpoints: set[int] = field(default_factory=set)  # The lengths at which the prefix cache keeps its row.

    @classmethod
    def begin(
        cls,
        model: LanguageModel,
        prompt: Sequence[int],
        sampling: Sampling,
        stop: Sequence[str] = (),
        draw: int = 0,
        options: TokenOptions | None = None,
    ) -> Self:
        """Check the prompt, and return its empty completion. One seed with different `draw`s gives other samples."""
        options = options or TokenOptions()
        rng = random.Random(None if sampling.seed is None else f"{sampling.seed}/{draw}")
        constraint = options.grammar.start() if options.grammar else None
        return cls(check_prompt(model, list(prompt)), sampling, rng, TextStream(stop), options, constraint)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.ids)

    @property
    def unread(self) -> int:
        """How many of the prompt's tokens have yet to be prefilled. The last one never is."""
        return self.length - 1 - self.cached

    @property
    def next_input(self) -> int:
        """The first token that the cache lacks."""
        return self.ids[-1] if self.ids else self.prompt[self.cached]

    def append(self, token: int, model: LanguageModel) -> None:
        """Add a sampled token, and finish if it ends the text or reaches a limit."""
        self.cached = self.length
        self.ids.append(token)
        if self.constraint:
            self.constraint.advance(token)
        ended = token in model.tokenizer.stop_ids
        full = len(self.ids) >= self.sampling.max_new_tokens or self.length >= model.context
        self.latest = self.stream.feed(model.tokenizer.output_bytes[token], last=ended or full)
        self.text += self.latest
        if self.stream.stopped:
            self.finish = "length" if self.constraint else "stop"  # A stop string cuts off what a grammar requires.
        elif ended:
            self.finish = "stop"
        elif full:
            self.finish = "length"
