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


@dataclass(frozen=True)
class Pair:
    """A better and a worse way to go on. Each is one reply, or several around tool calls."""

    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    tools: list[ToolSchema] = field(default_factory=list)


@dataclass(frozen=True)
class Problem:
    prompt: list[Message]
    answers: list[str]  # A right reply gives all of them. Empty when there is nothing to check it against.
    tools: list[ToolSchema] = field(default_factory=list)

    @property
    def question(self) -> str:
        """What the user said last. A tool's result may follow it."""
        return next((turn["content"] for turn in reversed(self.prompt) if turn["role"] == "user"), "")


@dataclass(frozen=True)
class Solution:
    prompt: list[Message]
    steps: list[str]
    labels: list[bool]  # Whether each step is right.


@dataclass(frozen=True)
class Choice:
    """Multiple choice. Each choice is scored as the text that follows the prompt and a space."""

    prompt: str
    choices: list[str]
    gold: int


Dialogue = Conversation | Pair | Problem | Solution
Record = Passage | Dialogue | Choice

# What each stage learns from.
STAGES = {
    "dpo": "preference pairs",
    "prm": "step-labelled solutions",
    "sft": "conversations",
    "pretrain": "plain text",
    "grpo": "prompts",
    "choice": "multiple-choice questions",  # These are only measured on.
}


def messages_of(record: Dialogue) -> list[Message]:
    """Everything that is said in it."""
    if isinstance(record, Conversation):
        return record.messages
    if isinstance(record, Pair):
        return [*record.prompt, *record.chosen, *record.rejected]
    if isinstance(record, Solution):
        return [*record.prompt, {"role": "assistant", "content": "\n".join(record.steps)}]
    return record.prompt
