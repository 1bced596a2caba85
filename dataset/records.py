"""The kinds of record that a data file can hold. Code that uses them knows nothing of file formats or layouts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..text.messages import Message, ToolSchema


@dataclass(frozen=True)
class Passage:
    """A piece of a document. Splitting bounds the memory used, and lets held-out data come from all over one book."""

    text: str
    first: bool = True  # Whether it starts its document.
    last: bool = True  # Whether it ends its document.


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[ToolSchema] = field(default_factory=list)
    rewords: str | None = None  # In a generated row, the user's question that it asks in other words, or "" if none.

    @property
    def question(self) -> str:
        return _last_question(self.messages)


@dataclass(frozen=True)
class Pair:
    """A preference pair. Each side is one reply, or several replies with tool calls between them."""

    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    tools: list[ToolSchema] = field(default_factory=list)


@dataclass(frozen=True)
class Problem:
    """A prompt for reinforcement learning or evaluation, with its reference answers."""

    prompt: list[Message]
    answers: list[str]  # A correct reply gives all of them. Empty when there is nothing to check it against.
    tools: list[ToolSchema] = field(default_factory=list)
    columns: Mapping[str, Any] = field(default_factory=dict)  # Its whole row, for a reward or an environment to read.

    @property
    def question(self) -> str:
        return _last_question(self.prompt)


@dataclass(frozen=True)
class Solution:
    """A solution with a label on each step, for training a process reward model."""

    prompt: list[Message]
    steps: list[str]
    labels: list[bool]  # Whether each step is correct.


@dataclass(frozen=True)
class Choice:
    """A multiple-choice question. Each choice is scored as the text that follows the prompt and a space."""

    prompt: str
    choices: list[str]
    gold: int  # The index of the correct choice.


Dialogue = Conversation | Pair | Problem | Solution  # The records that go through the chat template.
Record = Passage | Dialogue | Choice

# What each stage learns from.
STAGES = {
    "dpo": "preference pairs",
    "prm": "step-labeled solutions",
    "sft": "conversations",
    "pretrain": "plain text",
    "grpo": "prompts",
    "choice": "multiple-choice questions",  # This stage is only for evaluation.
}


def messages_of(record: Dialogue) -> list[Message]:
    """Return all of a record's messages, including both sides of a pair."""
    if isinstance(record, Conversation):
        return record.messages
    if isinstance(record, Pair):
        return [*record.prompt, *record.chosen, *record.rejected]
    if isinstance(record, Solution):
        return [*record.prompt, {"role": "assistant", "content": "\n".join(record.steps)}]
    return record.prompt


def columns_of(problems: Iterable[Problem]) -> list[str]:
    return list(dict.fromkeys(column for problem in problems for column in problem.columns))


def _last_question(messages: list[Message]) -> str:
    """Return the last user message. A reply or a tool's result may follow it."""
    return next((turn["content"] for turn in reversed(messages) if turn["role"] == "user"), "")


def text_size(record: Passage | Dialogue) -> int:
    """Return a record's size in bytes, which does not depend on the tokenizer. Even an empty message counts."""
    if isinstance(record, Passage):
        return len(record.text.encode())
    return sum(len(message["content"].encode()) + 1 for message in messages_of(record))


def tools_of(record: Dialogue) -> list[ToolSchema]:
    return [] if isinstance(record, Solution) else record.tools
