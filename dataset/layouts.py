"""Recognise a row by its fields, and turn it into records."""

from collections.abc import Iterable

from ..model.messages import Message
from .fields import BadField, Fields, as_text, decoded, first_of
from .passages import passages
from .records import Conversation, Record
from .turns import read_conversation, with_system


def read_row(row: Fields, chats: bool) -> Iterable[Record]:
    """`chats` says what the stage wants, which decides for a row that has both text and a conversation."""
    if "text" in row and not chats:
        return passages([as_text(row["text"], "text")])
    for key in ("messages", "conversations"):
        if key in row:
            return [read_conversation(row, key)]
    if "instruction" in row:
        return [_alpaca(row)]
    if "text" in row:
        return passages([as_text(row["text"], "text")])
    raise BadField(
        "the record",
        f"has the fields {', '.join(row) or '(none)'}, "
        "but needs text, messages, conversations, or instruction and output",
    )


def _alpaca(row: Fields) -> Conversation:
    if "output" not in row:
        raise BadField("output", "is missing beside instruction")
    parts = [as_text(row.get(name), name) for name in ("instruction", "input")]
    history = decoded(first_of(row, "history") or [], "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadField("history", "should be a list of [question, answer] pairs")
    exchanges = [[as_text(text, "history") for text in pair] for pair in history]
    exchanges.append(["\n\n".join(part for part in parts if part.strip()), as_text(row["output"], "output")])
    messages: list[Message] = []
    for question, answer in exchanges:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return Conversation(with_system(row, messages))
