"""One sequence that is being generated, and what its caller asked for."""

import codecs
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ...text.reply_format import without_partial_mark
from ..language_model import LanguageModel
from .constraints import Grammar
from .labels import LabelConstraint
from .log_probs import ScoredToken
from .sampling import Sampling


@dataclass(frozen=True)
class TokenOptions:
    """What a program may ask of a completion beyond `Sampling`, whose fields are also flags."""

    grammar: Grammar | LabelConstraint | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_log_probs: int | None = None  # Score each token, with this many of the likeliest. None scores nothing.
    stop: Sequence[str] = ()  # The text ends before the first of these.
    score_prompt: bool = False  # Whether the prompt's tokens are scored too.
    score_only: bool = False  # Whether that is all, and no token is generated.


class TextStream:
    """A decoder that holds back an incomplete UTF-8 character, and text that may be the start of a stop string."""

    def __init__(self, stop: Sequence[str] = ()) -> None:
        self.stop = [string for string in stop if string]
        self.stopped = False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._pending = ""

    def feed(self, data: bytes, last: bool = False) -> str:
        """Add a token's bytes, and return the text that is now safe to show. Pass `last` to flush the rest."""
        text = self._pending + self._decoder.decode(data, final=last)
        if stop_positions := [text.index(string) for string in self.stop if string in text]:
            self.stopped = True
            return text[: min(stop_positions)]
        safe = text if last else without_partial_mark(text, self.stop)
        self._pending = text[len(safe) :]
        return safe


@dataclass(eq=False)
class Completion:
    """One sequence, which is filled in as it is generated."""

    prompt: list[int]
    sampling: Sampling
    rng: random.Random  # Each has its own, so that a seed gives the same text whatever else is in the batch.
    stream: TextStream
    options: TokenOptions = TokenOptions()
    constraint: Grammar | LabelConstraint | None = None  # Its place in the grammar of its options.
    ids: list[int] = field(default_factory=list)  # The sampled tokens, including the one that ended them.
    log_probs: list[float] = field(default_factory=list)  # One for each of `ids`, if the scheduler records them.
    scored: list[ScoredToken] = field(default_factory=list)  # One for each of `ids`, if its options ask for them.
    scored_prompt: list[ScoredToken] = field(default_factory=list)  # The same for `prompt`.
    text: str = ""
    finish: Literal["stop", "length"] | None = None
    keep_cache: bool = False  # Whether it keeps its cache row after finishing, until it is removed or continued.
    cached: int = 0  # How many of its tokens the cache holds.
    reused: int = 0  # How many of its prompt's tokens were copied from another sequence, and not computed.
    checkpoints: set[int] = field(default_factory=set)  # The lengths at which the prefix cache keeps its row.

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
        self.text += self.stream.feed(model.tokenizer.output_bytes[token], last=ended or full)
        if self.stream.stopped:
            self.finish = "length" if self.constraint else "stop"  # A stop string cuts off what a grammar requires.
        elif ended:
            self.finish = "stop"
        elif full:
            self.finish = "length"
