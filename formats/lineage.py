"""A model's training history, which is stored in the run.json beside its weights."""

from dataclasses import dataclass, field
from typing import Any

# run.json has these beside "lineage" and not inside it, because format 1's first reader fails on a new key there.
LATER_FIELDS = ("system", "thinks", "labels", "greedy")
LINEAGE_PREFIX = "kindling."  # A GGUF file has those fields as keys with this prefix.


@dataclass(frozen=True)
class Lineage:
    """Where a model came from, and what it has been trained on."""

    origin: str | None = None  # The external model that training started from, if there was one.
    stages: list[dict[str, Any]] = field(default_factory=list)  # The data, length and metrics of each finished stage.
    starter: bool = False  # Whether it was trained only on the starter data. A later run may replace such a toy model.
    chats: bool = False  # Whether it has been fine-tuned on conversations.
    length: int | None = None  # Its longest training sequence, if Kindling trained it from scratch.
    tools: list[str] = field(default_factory=list)  # The names of the tools that it saw in training.
    system: str | None = None  # The system prompt that it was trained with. It gets that one unless given another.
    thinks: bool = False  # Whether most of the conversations that it was last fine-tuned on had reasoning.
    labels: list[str] = field(default_factory=list)  # If it is a classifier, all the replies that it may give.
    greedy: bool = False  # Whether its answers are exact ones, which sampling could only spoil.

    @property
    def is_greedy(self) -> bool:
        """Whether it takes the likeliest token unless it is given a temperature. A classifier always does."""
        return self.greedy or bool(self.labels)

    def choose_system(self, given: str | None) -> str | None:
        """Return the system prompt to use: the given one, or else the model's own. A blank one asks for none."""
        if given is None:
            return self.system
        return given if given.strip() else None
