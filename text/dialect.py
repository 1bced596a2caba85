"""Find out what a chat template can express, by rendering small conversations, and give it messages in its own terms.

No model is known by name here, so a fine-tuned or a new model works if it writes one of the known reply formats.
"""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from ..base.errors import UserError
from .messages import Message, ToolSchema, tool_call
from .reply_format import CALL_FORMATS, REASONING_MARKS, TAGGED_JSON, THINK_TAGS, VISIBLE_MARKS, CallFormat, ReplyFormat
from .template import ChatTemplate
from .tokenizer import Tokenizer

QUESTION: Message = {"role": "user", "content": "probe_question"}
ANSWER: Message = {"role": "assistant", "content": "probe_answer"}
RESULT: Message = {"role": "tool", "content": "probe_result"}
CALL = tool_call("probe_call", {"count": 2, "text": "a b"})
PROPERTIES = {"count": {"type": "integer", "description": "A."}, "text": {"type": "string", "description": "B."}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["count"]}
TOOLS = [
    {"type": "function", "function": {"name": "probe_call", "description": "probe_tool", "parameters": PARAMETERS}}
]


def calling(count: int) -> Message:
    """Return a reply that makes the probing call `count` times."""
    return {"role": "assistant", "content": "", "tool_calls": [CALL] * count}


class Dialect:
    """A chat template, with what it takes to render a conversation in it and to find the replies in that text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._source = tokenizer.template or ""
        self._template = ChatTemplate(self._source, tokenizer.roles)
        self._added_tokens = {token["content"] for token in tokenizer.definition["added_tokens"]}
        self._adds_spaces = tokenizer.spaces_after_control or tokenizer.splits_words
        self.control_pattern = _any_of(list(tokenizer.control))
        self.stop_pattern = _any_of([name for name, token in tokenizer.control.items() if token in tokenizer.stop_ids])

        # Each of these changes what `render` gives the template, so each probe builds on the ones before it.
        self.needs_parts = self._tools_in_system = False
        self._call_writer: CallFormat | None = None
        self.needs_parts = "probe_question" not in self._probe([QUESTION])
        self._tools_in_system = "probe_tool" not in self._probe([QUESTION], TOOLS)
        self._tools_in_system &= "probe_tool" in self._probe([QUESTION], TOOLS)

        thought = self._probe([QUESTION, {**ANSWER, "reasoning_content": "probe_thought"}])
        known = [marks for text in (thought, self._source) for marks in REASONING_MARKS if marks.is_in(text)]
        self.marks = known[0] if known else THINK_TAGS
        self.supports_reasoning = bool(known)
        start, end = re.escape(self.marks.start), re.escape(self.marks.end)
        self._empty_reasoning = re.compile(rf"\s*(?:{start}\s*)?{end}\s*")
        self.call_format = self._find_call_format()

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
        add_generation_prompt: bool = False,
        thinking: bool | None = None,
    ) -> str:
        turns = self._with_calls(messages)
        if tools and self._tools_in_system:  # Phi-4-mini looks for them there.
            if not turns or turns[0]["role"] != "system":
                turns.insert(0, {"role": "system", "content": "You are a helpful assistant with some tools."})
            turns[0] = turns[0] | {"tools": json.dumps([tool["function"] for tool in tools], ensure_ascii=False)}
        if self.needs_parts:  # Some multimodal templates take no plain strings.
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        # Templates differ in what they call this switch.
        switches = {} if thinking is None else {"open_thinking": thinking, "enable_thinking": thinking}
        return self._template.render(
            messages=turns, tools=tools or None, add_generation_prompt=add_generation_prompt, **switches
        )

    def split_reply(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> tuple[str, str]:
        """Return the prompt of the last message, and that message's text up to and including its stop token.

        Many templates write a past reply differently from how the model generated it, usually without its reasoning.
        The reply is then put together from its parts.
        """
        *history, reply = messages
        reasoning = reply.get("reasoning_content", "").strip() if self.supports_reasoning else ""
        thinking = None
        prompt = self.render(history, tools, add_generation_prompt=True)
        if reasoning and prompt.rstrip().endswith(self.marks.end):  # By default, the model does not think.
            thinking = True
            prompt = self.render(history, tools, add_generation_prompt=True, thinking=True)
        text = self.render(messages, tools, thinking=thinking)
        if text.startswith(prompt) and (stop := self.stop_pattern.search(text, len(prompt))):
            written = text[len(prompt) : stop.end()]
            if reasoning in written and not (self._reply_header and written.startswith(self._reply_header)):
                return prompt, written

        start, end, padding = self.marks
        closing = f"{padding}{end}" + (padding * 2 if self.marks is THINK_TAGS else "")
        if prompt.rstrip().endswith(start):
            return prompt, reasoning + closing + self.reply_body(reply, tools)
        thought = f"{start}{padding}{reasoning}{closing}" if reasoning else ""
        return prompt, thought + self.reply_body(reply, tools)

    def reply_body(self, reply: Message, tools: Sequence[ToolSchema] = ()) -> str:
        """Return what the template writes for a reply after the reasoning: its content, calls and stop token."""
        plain = reply.copy()
        plain.pop("reasoning_content", None)
        prompt = self.render([QUESTION], tools, add_generation_prompt=True)
        for mark in (self.marks.end, self.marks.start):
            if prompt.rstrip().endswith(mark):
                prompt = prompt.rstrip().removesuffix(mark)
        # A turn of GLM's has no end of its own. The model stops by beginning the next turn.
        next_turns = [RESULT] * len(plain.get("tool_calls", [])) or [QUESTION]
        for after in ([], next_turns):
            text = self.render([QUESTION, plain, *after], tools)
            if text.startswith(prompt) and (stop := self.stop_pattern.search(text, len(prompt))):
                empty = self._empty_reasoning.match(text, len(prompt))
                return text[empty.end() if empty else len(prompt) : stop.end()]
        raise UserError(
            "The model's chat template does not write a reply after its prompt and end it with a stop token."
        )

    @cached_property
    def reply_format(self) -> ReplyFormat:
        reply = self.split_reply([QUESTION, ANSWER])[1] if self.supports_replies else ""
        leading_space = self._adds_spaces or reply[:1].isspace()
        return ReplyFormat(self.call_format or TAGGED_JSON, self.marks, leading_space)

    @cached_property
    def supports_replies(self) -> bool:
        """Whether a reply ends with a stop token, and has no text but its content."""
        return self.as_generated(ANSWER).strip() == "probe_answer"

    @cached_property
    def supports_system(self) -> bool:
        return "probe_system" in self._probe([{"role": "system", "content": "probe_system"}, QUESTION])

    @cached_property
    def supports_parallel_calls(self) -> bool:
        return self.call_format is not None and self._round_trips(self.call_format, 2)

    @cached_property
    def supports_text_with_calls(self) -> bool:
        return "probe_answer" in self.as_generated({**calling(1), "content": "probe_answer"}, TOOLS)

    @cached_property
    def keeps_inline_reasoning(self) -> bool:
        """Whether reasoning may stay in a reply's content, between <think> tags, as many datasets have it."""
        if not self.supports_reasoning:
            return True
        if self.marks is not THINK_TAGS or self.control_pattern.search(THINK_TAGS.start):
            return False
        content = "<think>probe_thought</think>probe_answer"
        prompt = self._probe([QUESTION])
        is_neutral = not prompt.rstrip().endswith((THINK_TAGS.start, THINK_TAGS.end))
        return is_neutral and self._probe([QUESTION, {**ANSWER, "content": content}]).startswith(prompt + content)

    @cached_property
    def _reply_header(self) -> str:
        """The text that begins the assistant's turn. It belongs to a prompt, and is never trained."""
        return self._probe([QUESTION]).removeprefix(self.render([QUESTION]))

    def _find_call_format(self) -> CallFormat | None:
        """Return the format that reads back the calls that the template writes. It must also list the tools."""
        if "probe_tool" not in self._probe([QUESTION], TOOLS):
            return None
        if "a b" not in self.as_generated(calling(1), TOOLS):
            # The calls belong in the content. The template's instructions or the vocabulary show their format.
            writers = [form for form in reversed(CALL_FORMATS) if form.write]  # The commonest says least.
            named = [form for text in (self._source, self._added_tokens) for form in writers if form.start in text]
            self._call_writer = named[0] if named else None
        return next((form for form in CALL_FORMATS if self._round_trips(form, 1)), None)

    def _round_trips(self, form: CallFormat, count: int) -> bool:
        content, blocks = form.split(self.as_generated(calling(count), TOOLS))
        calls = [call for block in blocks for call in form.parse(block, TOOLS)]
        results = self._probe([QUESTION, calling(count), *[RESULT] * count], TOOLS).count("probe_result")
        return calls == [CALL] * count and not content.strip() and results == count

    def _with_calls(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Link each tool result to its call, by the id and the name that some templates need. They come in order."""
        turns: list[Any] = list(messages)
        unanswered: list[dict[str, Any]] = []
        for index, message in enumerate(messages):
            if calls := message.get("tool_calls"):
                # Mistral's templates refuse an id that is not nine characters long.
                unanswered = [{**call, "id": f"call{number:05d}"} for number, call in enumerate(calls)]
                turns[index] = {**message, "tool_calls": list(unanswered)}
                if self._call_writer and self._call_writer.write:
                    written = self._call_writer.write([call["function"] for call in calls])
                    turns[index]["content"] = "\n".join(filter(None, (message["content"], written)))
                    del turns[index]["tool_calls"]
            elif message["role"] == "tool" and unanswered:
                call = unanswered.pop(0)
                turns[index] = {**message, "tool_call_id": call["id"], "name": call["function"]["name"]}
        return turns

    def _probe(self, messages: list[Message], tools: Sequence[ToolSchema] = ()) -> str:
        """Render a conversation, or return nothing if the template refuses it."""
        try:
            return self.render(messages, tools, add_generation_prompt=messages[-1]["role"] != "assistant")
        except UserError:
            return ""

    def as_generated(self, reply: Message, tools: Sequence[ToolSchema] = ()) -> str:
        """Return a reply's text as the decoder would give it, or nothing if the template cannot write it."""
        try:
            body = self.reply_body(reply, tools)
        except UserError:
            return ""
        return self.control_pattern.sub(lambda token: token[0] if token[0] in VISIBLE_MARKS else "", body)


_DIALECTS: WeakKeyDictionary[Tokenizer, Dialect] = WeakKeyDictionary()


def dialect_of(tokenizer: Tokenizer) -> Dialect:
    """Return the dialect of a tokenizer's template. It is compiled and probed only once."""
    if tokenizer not in _DIALECTS:
        _DIALECTS[tokenizer] = Dialect(tokenizer)
    return _DIALECTS[tokenizer]


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    """Return a pattern that captures any of the tokens, preferring the longest."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first))})")
