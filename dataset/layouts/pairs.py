"""Read preference pairs: a prompt and two replies, or two whole conversations that share a prefix."""

from ...text.messages import Message
from ..records import Conversation, Pair
from .chats import add_system_and_tools, is_nonempty_reply, prompt_messages, read_prompt, read_replies
from .fields import BadField
from .row import Row, SkipRecord
from .tool_tags import without_tool_tags


def read_pair(row: Row) -> Pair:
    chosen = read_replies(row, "chosen")
    rejected = read_replies(row, "rejected")
    if any(side and side[0]["role"] != "assistant" for side in (chosen, rejected)):  # They are whole conversations.
        shared = _shared_prefix_len(chosen, rejected)
        conversation = add_system_and_tools(row, Conversation(chosen[:shared]))
        prompt = conversation.messages
        chosen = chosen[shared:]
        rejected = rejected[shared:]
    elif row.has("messages") or row.has("prompt"):
        conversation = read_prompt(row)
        prompt = prompt_messages(conversation)
    else:
        raise BadField("prompt", "is missing beside chosen and rejected", "Add it, or name it: --columns prompt=FIELD")
    chosen, rejected = (
        without_tool_tags(Conversation(side, conversation.tools)).messages for side in (chosen, rejected)
    )
    if not all(any(map(is_nonempty_reply, side)) for side in (chosen, rejected)):
        raise SkipRecord("an empty reply")
    if _stripped(chosen) == _stripped(rejected):
        raise SkipRecord("two identical replies")
    if not prompt or chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
        raise BadField("chosen and rejected", "answer different prompts")
    return Pair(prompt, chosen, rejected, conversation.tools)


def _shared_prefix_len(chosen: list[Message], rejected: list[Message]) -> int:
    """Return how many leading turns are the same. Identical conversations keep their last turn as the reply."""
    if chosen == rejected:
        return len(chosen) - 1
    for index, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one != other:
            return index
    return min(len(chosen), len(rejected))


def _stripped(messages: list[Message]) -> list[Message]:
    return [{**message, "content": message["content"].strip()} for message in messages]
