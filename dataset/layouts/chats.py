"""Read conversations and preference pairs: as messages (OpenAI, ShareGPT), or as a prompt and a reply (Alpaca)."""

import operator
import re
from itertools import takewhile
from typing import Any

from ...text.messages import Message, with_default_system
from ...text.renderer import INLINE_REASONING
from ..records import Conversation, Pair
from .fields import BadField, as_answer, as_list, as_text, is_blank, normalize_name
from .row import Row, SkipRecord, WrongLayout
from .tool_tags import with_tools
from .transcripts import split_templated, without_turn_end
from .turns import SERIALIZED_TURNS, is_reply_turn, read_tools, read_turns, try_read_turns

USER_NAME = re.compile(r"[\w.@-]+|[A-Z][a-z]+ [A-Z][\w.'-]*", re.ASCII)
MAX_SWITCH_CHARS = 20


def read_conversation(row: Row) -> Conversation:
    conversation = read_prompt(row)
    messages = conversation.messages
    answered = row.has("messages") and messages and messages[-1]["role"] == "assistant"
    if "response" in row.columns or (row.has("response") and not answered):
        messages += with_tools(_read_response(row), conversation.tools).messages
    _check_conversation(messages, needs_user=not row.has("messages"))
    _add_reasoning(row, messages[-1])
    if row.names("prompt") == ["user"] and "user" in row.used and USER_NAME.fullmatch(str(row.fields["user"])):
        row.refuse_unused_text()  # The column may say who asked, rather than what.
    if not row.columns and not row.has("messages") and (options := row.option_columns):
        raise WrongLayout(
            "the layout",
            f"is ambiguous: of the fields {row.field_list}, {' and '.join(options.values())} look like options",
            "Name the column with the correct option, or the reply: --columns gold=FIELD or --columns response=FIELD",
        )
    return conversation


def _add_reasoning(row: Row, reply: Message) -> None:
    """Give the reply the reasoning that the row has in a field of its own, unless the reply has some already."""
    names = row.names("reasoning")
    if not names or reply["role"] != "assistant" or "reasoning_content" in reply or "</think>" in reply["content"]:
        return
    # Beside a label it may be an annotator's note, and a field of single words is a switch or a category.
    is_guess = row.assigned or all(
        len(word) <= MAX_SWITCH_CHARS and "=" not in word for word in row.preview.words(names[0])
    )
    if is_guess and "reasoning" not in row.columns:
        return
    text = as_text(*row.get("reasoning"))
    tagged = INLINE_REASONING.match(text)
    if reasoning := (tagged[1] if tagged else text).strip():
        reply["reasoning_content"] = reasoning


def is_templated_text(row: Row) -> bool:
    """Return whether a row's text is a conversation that a chat template has already written out."""
    text = row.fields.get("text")
    return not row.columns and isinstance(text, str) and bool(split_templated(text))


def read_templated_text(row: Row) -> Conversation:
    conversation = add_system_and_tools(row, try_read_turns(*row.get("text")) or Conversation([]))
    _check_conversation(conversation.messages, needs_user=False)
    return conversation


def _check_conversation(messages: list[Message], needs_user: bool) -> None:
    """Raise SkipRecord unless there is a reply to learn, and something that it answers."""
    if not any(_is_nonempty_reply(message) and message.get("weight") != 0 for message in messages[1:]):
        raise SkipRecord("no reply")
    questions = [message["content"] for message in messages if message["role"] == "user"]
    if (needs_user and not questions) or any(map(is_blank, questions)):
        raise SkipRecord("no prompt")


def read_prompt(row: Row) -> Conversation:
    """Return the row's messages, without any reply that has a field of its own."""
    if row.has("messages"):
        return add_system_and_tools(row, read_turns(*row.get("messages")))
    value, name = row.get("prompt")
    if conversation := try_read_turns(value, name):
        return add_system_and_tools(row, conversation)
    question = with_context(row, as_text(value, name), name)
    asked: list[Message] = [{"role": "user", "content": question}] if question.strip() else []
    return add_system_and_tools(row, Conversation(_history(row) + asked))


def _read_replies(row: Row, part: str) -> list[Message]:
    """Return the messages of a field that holds a reply: as text, as one turn or as a list of turns."""
    value, name = row.get(part)
    if turns := try_read_turns(value, name):
        return turns.messages
    return [{"role": "assistant", "content": "" if value == [] else as_text(value, name)}]


def _read_response(row: Row) -> list[Message]:
    """Return the reply to learn. JSON is the answer itself, unless it is plainly the conversation's next turns."""
    value, name = row.get("response")
    prompt = row.prompt_text
    if isinstance(value, str):
        if split_templated(prompt):
            value = without_turn_end(value)
        is_turns = row.has("messages") or bool(SERIALIZED_TURNS.match(prompt))
    else:
        is_turns = _holds_turns(value, name)
    if is_turns and (turns := try_read_turns(value, name, transcripts=False)):
        return turns.messages
    is_missing = value == [] and not _holds_lists(row, name)
    return [{"role": "assistant", "content": "" if is_missing else as_answer(value, name)}]


def _holds_lists(row: Row, name: str) -> bool:
    """Return whether a field's replies are JSON arrays, such as of labels. An empty one is then the answer "none"."""
    values = row.preview.columns.get(normalize_name(name), [])
    if name in ("answers", "outputs") or not all(isinstance(value, list) or is_blank(value) for value in values):
        return False
    items = [item for value in values if isinstance(value, list) for item in value[:1]]
    return not any(is_reply_turn(item) or (isinstance(item, dict) and "answer_start" in item) for item in items)


def _holds_turns(value: Any, name: str) -> bool:
    if not isinstance(value, list):
        return is_reply_turn(value)
    if value and name in ("answer", "answers", "outputs") and all(isinstance(item, str) for item in value):
        raise BadField(name, "is a list of several answers", f"To learn the first: --columns response={name}.0")
    return any(is_reply_turn(item) or not isinstance(item, str | dict) for item in value)


def add_system_and_tools(row: Row, conversation: Conversation) -> Conversation:
    """Add the system prompt and the tools that the row has in fields of their own."""
    system = as_text(*row.get("system"))
    messages = with_default_system(conversation.messages, system if system.strip() else None)
    return with_tools(messages, read_tools(row.get("tools")[0]) + conversation.tools)


def prompt_messages(conversation: Conversation) -> list[Message]:
    """Return the messages up to the last user or tool turn, which are what a new reply would follow."""
    inputs = [index for index, message in enumerate(conversation.messages) if message["role"] in ("user", "tool")]
    if not inputs or is_blank(conversation.messages[inputs[-1]]["content"]):
        raise SkipRecord("no prompt")
    return conversation.messages[: inputs[-1] + 1]


def _is_nonempty_reply(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip() or message.get("tool_calls"))


def with_context(row: Row, question: str, question_name: str) -> str:
    """Join the row's context to its question. The context follows an instruction, and precedes a question."""
    context, name = row.get("context")
    context = as_text(context, name)
    parts = [question, context] if question_name == "instruction" or name == "input" else [context, question]
    separator = " " if name == "body" else "\n\n"  # SVAMP's body and question are one paragraph.
    return separator.join(part for part in parts if part.strip())


def _history(row: Row) -> list[Message]:
    messages: list[Message] = []
    for pair in as_list(*row.get("history")):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadField("history", "should be a list of [question, answer] pairs")
        question, answer = (as_text(text, "history") for text in pair)
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return messages


def read_pair(row: Row) -> Pair:
    """Read a prompt and two replies, or two whole conversations that share a prefix."""
    chosen = _read_replies(row, "chosen")
    rejected = _read_replies(row, "rejected")
    if any(side and side[0]["role"] != "assistant" for side in (chosen, rejected)):  # They are whole conversations.
        # Identical conversations keep their last turn as the reply.
        shared = sum(takewhile(bool, map(operator.eq, chosen, rejected))) - (chosen == rejected)
        conversation = add_system_and_tools(row, Conversation(chosen[:shared]))
        prompt = conversation.messages
        chosen = chosen[shared:]
        rejected = rejected[shared:]
    elif row.has("messages") or row.has("prompt"):
        conversation = read_prompt(row)
        prompt = prompt_messages(conversation)
    else:
        raise BadField("prompt", "is missing beside chosen and rejected", "Add it, or name it: --columns prompt=FIELD")
    chosen, rejected = (with_tools(side, conversation.tools).messages for side in (chosen, rejected))
    if not all(any(map(_is_nonempty_reply, side)) for side in (chosen, rejected)):
        raise SkipRecord("an empty reply")
    if _stripped(chosen) == _stripped(rejected):
        raise SkipRecord("two identical replies")
    if not prompt or chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
        raise BadField("chosen and rejected", "answer different prompts")
    return Pair(prompt, chosen, rejected, conversation.tools)


def _stripped(messages: list[Message]) -> list[Message]:
    return [{**message, "content": message["content"].strip()} for message in messages]
