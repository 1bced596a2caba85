"""One browser tab's conversation. The browser stores a copy, so that it survives a reload and a restart."""

from dataclasses import dataclass, field

from pydantic import TypeAdapter, ValidationError

from .transcript import Turn


@dataclass
class Conversation:
    model: str | None = None
    documents: str = ""  # The id of an upload.
    turns: list[Turn] = field(default_factory=list)

    @classmethod
    def from_json(cls, stored: object) -> "Conversation":
        """Read the browser's copy. A first visit has none, and another version's may not fit: both start anew."""
        try:
            conversation = ADAPTER.validate_json(str(stored))
        except ValidationError:
            return cls()
        conversation.stop()
        return conversation

    def to_json(self) -> str:
        return ADAPTER.dump_json(self).decode()

    def stop(self) -> None:
        for turn in self.turns:
            turn.state = "ended"


ADAPTER = TypeAdapter(Conversation)
