"""Turn chat messages into token ids and a loss mask. Training, rollouts, chat and the server all use this one path.

The text is always what the chat template renders. The ids are that text's tokens, with two exceptions:

- A control token that appears inside a message is encoded as ordinary text.
- Each reply is encoded separately from its prompt, because that is how the model has to generate it.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ...device.errors import UserError
from .messages import Message, ToolSchema, is_valid_text, tool_call
from .template import CHATML, ChatTemplate
from .tokenizer import END_OF_TURN, Tokenizer

# While the template runs, this is inserted into each control token in a message, to tell it from the template's own.
# It is a lone surrogate, so no valid text contains it.
ESCAPE = "\ud800"
# This stands in for a reply, so that the text that the template writes after the reply can be found.
PLACEHOLDER = ESCAPE * 2

# A segment is a control token, the start of a text (where some tokenizers add a space), or a continuation of one.
SegmentKind = Literal["control", "start", "continuation"]


class Example(NamedTuple):
    """One tokenized training sequence."""

    input_ids: list[int]
    loss_mask: list[bool]  # True for each token that the model is trained to produce.


class Span(NamedTuple):
    """A stretch of rendered text, such as a prompt or a reply. No token crosses from one span into the next."""

    text: str
    in_loss: bool = False


class Renderer:
    """Applies a tokenizer's chat template to messages, and tokenizes the result."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.template is None:
            raise UserError("This model has no chat template. Fine-tune it with `kindling sft` first, which adds one.")
        self.tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer.template, tokenizer.roles)
        self._control_pattern = _any_of(list(tokenizer.control))
        self._stop_pattern = _any_of([name for name, token in tokenizer.control.items() if token in tokenizer.stop_ids])

    def text(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), add_generation_prompt: bool = False
    ) -> str:
        """Return the template's output, as `apply_chat_template(tokenize=False)` does in transformers."""
        return self._render(messages, tools, add_generation_prompt)

    def encode_chat(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), add_generation_prompt: bool = False
    ) -> list[int]:
        """Return the ids of the whole conversation, encoded as one text, as transformers encodes it."""
        text = self._render(self._escape(messages), self._escape(tools), add_generation_prompt)
        return self._input_ids([Span(text)])

    def prompt(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), thinking: bool | None = None
    ) -> list[int]:
        """Return the ids to generate the next reply from. `examples` puts exactly these before that reply."""
        return self._input_ids(self.prompt_spans(messages, tools, thinking))

    def prompt_spans(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), thinking: bool | None = None
    ) -> list[Span]:
        """Return the text of `prompt`, split at each earlier reply as it is in training."""
        messages = self._escape(messages)
        tools = self._escape(tools)
        text = self._render(messages, tools, add_generation_prompt=True, thinking=thinking)
        history = self._sequences(messages, tools)[-1]
        return _extend(history, text) or [Span(text)]

    def prompt_length(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> int:
        """Return the length of `prompt` to within a token or so. This renders once, instead of once for each turn."""
        return len(self.encode_chat(messages, tools, add_generation_prompt=True))

    def reply_span(self, text: str) -> Span:
        """Return a span for part of a reply, which follows a prompt or an earlier part."""
        return Span(self._escape(text), in_loss=True)

    def examples(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> list[Example]:
        """Return a conversation's training examples: usually one, but several if the template rewrites past turns."""
        return self.encode(self.example_spans(messages, tools))

    def example_spans(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> list[list[Span]]:
        """Return the text of `examples`, so that many conversations can be encoded in one batch."""
        sequences = self._sequences(self._escape(messages), self._escape(tools))
        return [spans for spans in sequences if any(span.in_loss for span in spans)]

    def encode(self, sequences: Sequence[list[Span]]) -> list[Example]:
        """Tokenize each list of spans into an example. Text that occurs more than once is tokenized only once."""
        segmented = [list(self._segments(spans)) for spans in sequences]
        segment_ids: dict[tuple[str, SegmentKind], list[int]] = {
            (token, "control"): [token_id] for token, token_id in self.tokenizer.control.items()
        }
        text_kinds: tuple[SegmentKind, ...] = ("start", "continuation")
        for batch_kind in text_kinds:
            texts = list({text for segments in segmented for text, kind, _ in segments if kind == batch_kind})
            encoded = self.tokenizer.encode_batch(texts, continuing=batch_kind == "continuation")
            for text, ids in zip(texts, encoded, strict=True):
                segment_ids[text, batch_kind] = ids

        examples = []
        for segments in segmented:
            example = Example([], [])
            for text, kind, in_loss in segments:
                ids = segment_ids[text, kind]
                example.input_ids.extend(ids)
                example.loss_mask.extend([in_loss] * len(ids))
            examples.append(example)
        return examples

    def ids_after_reply(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema], thinking: bool | None = None
    ) -> list[int]:
        """Return the ids from the end of the last reply to the start of the next one, which hold the tool results.

        They can be appended to the sampled ids, so those never have to be decoded and encoded again.
        """
        escaped: list[Message] = self._escape(messages)
        last_reply = max(index for index, message in enumerate(escaped) if message["role"] == "assistant")
        escaped[last_reply] = {"role": "assistant", "content": PLACEHOLDER}
        text = self._render(escaped, self._escape(tools), add_generation_prompt=True, thinking=thinking)
        return self._ids_after_placeholder(text)

    @cached_property
    def closing_ids(self) -> list[int]:
        """The ids that the template writes after the stop token of the last reply."""
        return self._ids_after_placeholder(self._render_probe({"role": "assistant", "content": PLACEHOLDER}))

    @property
    def supports_tools(self) -> bool:
        """Whether the template shows tools and writes calls in the format that Kindling parses. Many do neither."""
        reply: Message = {"role": "assistant", "content": "", "tool_calls": [tool_call("probe_call", {})]}
        function = {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        text = self._render_probe(reply, [{"type": "function", "function": function}])
        return "probe_tool" in text and bool(re.search(r'<tool_call>\s*\{"name": "probe_call"', text))

    def require_tools(self) -> None:
        if not self.supports_tools:
            raise UserError(
                "This model's chat template has no place for tools. "
                "Leave them out, or fine-tune it on tool calls with `kindling sft`."
            )

    @property
    def supports_reasoning(self) -> bool:
        """Whether the template writes out a reply's `reasoning_content`."""
        reply: Message = {"role": "assistant", "content": "!", "reasoning_content": "probe_thought"}
        return "probe_thought" in self._render_probe(reply)

    def _ids_after_placeholder(self, text: str) -> list[int]:
        """Return the ids that follow the stop token of the reply whose content is PLACEHOLDER."""
        after_reply = text.partition(PLACEHOLDER)[2]
        _, stop_token, rest = self._stop_pattern.split(after_reply, maxsplit=1)
        return self._input_ids([Span(stop_token + rest)])[1:]

    def _sequences(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> list[list[Span]]:
        """Split a conversation into sequences in which each reply follows the exact prompt that it has at inference.

        Replies share a sequence as long as each prompt extends the text so far. A new sequence starts where the
        template rewrites earlier turns, for example to drop their reasoning.
        """
        sequences: list[list[Span]] = [[]]
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index == 0:
                continue
            prompt, reply = self._split_reply(messages[: index + 1], tools)
            if extended := _extend(sequences[-1], prompt):
                sequences[-1] = extended
            else:
                sequences.append([Span(prompt)])
            has_content = bool(message["content"].strip() or message.get("tool_calls"))
            sequences[-1].append(Span(reply, in_loss=has_content and message.get("weight") != 0))
        return sequences

    def _split_reply(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> tuple[str, str]:
        """Return the prompt of the last message, and that message's text up to and including its stop token."""
        text = self._render(messages, tools, add_generation_prompt=False)
        for thinking in (None, True, False):
            prompt = self._render(messages[:-1], tools, add_generation_prompt=True, thinking=thinking)
            if not text.startswith(prompt):
                continue
            if stop := self._stop_pattern.search(text, len(prompt)):
                return prompt, text[len(prompt) : stop.end()]
        raise UserError(
            "The model's chat template does not write a reply after its prompt and end it with a stop token."
        )

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema],
        add_generation_prompt: bool,
        thinking: bool | None = None,
    ) -> str:
        # Templates differ in what they call this switch.
        switches = {} if thinking is None else {"open_thinking": thinking, "enable_thinking": thinking}
        return self._template.render(
            messages=messages, tools=tools or None, add_generation_prompt=add_generation_prompt, **switches
        )

    def _render_probe(self, reply: Message, tools: Sequence[ToolSchema] = ()) -> str:
        """Render a one-turn conversation, to see what the template does with `reply`."""
        return self._render([{"role": "user", "content": "?"}, reply], tools, add_generation_prompt=False)

    def _input_ids(self, spans: list[Span]) -> list[int]:
        return self.encode([spans])[0].input_ids

    def _segments(self, spans: list[Span]) -> Iterator[tuple[str, SegmentKind, bool]]:
        """Split spans at their control tokens. Yield each segment's text, its kind, and whether it is in the loss."""
        starts_text = not spans[0].in_loss  # A reply always continues its prompt, even when it is encoded alone.
        for span in spans:
            for index, text in enumerate(self._control_pattern.split(span.text)):
                if index % 2:  # The split alternates between text and control tokens.
                    yield text, "control", span.in_loss
                    starts_text = self.tokenizer.spaces_after_control
                elif text:
                    yield text.replace(ESCAPE, ""), "start" if starts_text else "continuation", span.in_loss
                    starts_text = False

    def _escape(self, value: Any) -> Any:
        """Return a copy of a JSON-like value, with ESCAPE inserted into every control token in its strings."""
        if isinstance(value, str):
            if not is_valid_text(value):
                raise UserError("The text holds half of a surrogate pair, which is not a character. Remove it.")
            return self._control_pattern.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(item) for item in value]
        return value


def with_default_template(tokenizer: Tokenizer) -> Tokenizer:
    """Return the tokenizer with Kindling's chat template. Turns end with its own EOS token, which the model knows."""
    return replace(tokenizer, template=CHATML.replace(END_OF_TURN, tokenizer.roles["eos_token"]))


def _extend(spans: list[Span], text: str) -> list[Span] | None:
    """Return `spans` plus a span for the rest of `text`, or None if `text` does not begin with them."""
    prefix = "".join(span.text for span in spans)
    if not text.startswith(prefix):
        return None
    return [*spans, Span(text[len(prefix) :])]


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    """Return a pattern that captures any of the tokens, preferring the longest."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first))})")
