"""What a file is understood to hold. Nothing after these types knows about files or layouts."""

from dataclasses import dataclass, field

from ..model.messages import Message, ToolSchema


@dataclass(frozen=True)
class Passage:
    """A piece of a document. Pieces keep memory flat, and let a held-out set be drawn from all over a single book."""

    text: str
    first: bool = True
    last: bool = True


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[ToolSchema] = field(default_factory=list)


Record = Passage | Conversation
