"""Turn chat messages into token ids and a loss mask. Training, rollouts, chat and the server all use this one path.

The text is always what the chat template renders. The ids are that text's tokens, with two exceptions:

- A control token that appears inside a message is encoded as ordinary text.
- Each reply is encoded separately from its prompt, because that is how the model has to generate it.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ..base.errors import UserError
from .dialect import ANSWER, QUESTION, dialect_of
from .messages import Message, ToolSchema, is_valid_text, tool_call
from .tokenizer import Tokenizer

# While the template runs, this is inserted into each control token in a message, to tell it from the template's own.
# It is a lone surrogate, so no valid text contains it.
ESCAPE = "\ud800"
# This stands in for a message, so that the text that the template writes around it can be found.
PLACEHOLDER = ESCAPE * 2
INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)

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
        self.dialect = dialect_of(tokenizer)
        added = tokenizer.definition["added_tokens"]
        self._strips_left = {token["content"] for token in added if token.get("lstrip")}
        self._strips_right = {token["content"] for token in added if token.get("rstrip")}

    def text(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), add_generation_prompt: bool = False
    ) -> str:
        """Return the template's output, as `apply_chat_template(tokenize=False)` does in transformers."""
        return self.dialect.render(messages, tools, add_generation_prompt)

    def encode_chat(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), add_generation_prompt: bool = False
    ) -> list[int]:
        """Return the ids of the whole conversation, encoded as one text, as transformers encodes it."""
        text = self.dialect.render(self._prepare(messages), self._escape(tools), add_generation_prompt)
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
        messages = self._prepare(messages)
        tools = self._escape(tools)
        text = self.dialect.render(messages, tools, add_generation_prompt=True, thinking=thinking)
        try:
            history = self._sequences(messages, tools)[-1]
        except UserError:  # The earlier replies could not have been trained on, so there is no split to match.
            return [Span(text)]
        return _extend(history, text) or [Span(text)]

    def unfinished(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> list[int]:
        """Return the ids from which the last message, a reply, is continued."""
        *earlier, last = self._prepare(messages)
        marked: Message = {**last, "content": last["content"] + PLACEHOLDER}
        *spans, reply = self._sequences([*earlier, marked], self._escape(tools))[-1]
        return self._input_ids([*spans, Span(reply.text.rpartition(PLACEHOLDER)[0])])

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
        sequences = self._sequences(self._prepare(messages), self._escape(tools))
        return [spans for spans in sequences if any(span.in_loss for span in spans)]

    def joined_spans(
        self, prompt: Sequence[Message], continuation: Sequence[Message], tools: Sequence[ToolSchema] = ()
    ) -> list[Span]:
        """Return one sequence that trains every reply of `continuation`, as one side of a preference pair must be.

        Where the template would rewrite one of those replies in a later prompt, it stays as it was generated.
        """
        context: list[Message] = [{**message, "weight": 0} for message in prompt]
        messages = self._prepare([*context, *continuation])
        spans = self._sequences(messages, self._escape(tools), joined_from=len(prompt) + 1)[-1]
        if not any(span.in_loss for span in spans):
            raise UserError("one side of the pair has no reply to train on")
        return spans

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
            segment_ids |= {(text, batch_kind): ids for text, ids in zip(texts, encoded, strict=True)}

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
        """Return the ids from the end of the last reply to the start of the next one, which hold what answered it.

        They can be appended to the sampled ids, so those never have to be decoded and encoded again.
        """
        last_reply = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
        first, *others = self._escape(messages[last_reply + 1 :])
        calls = messages[last_reply].get("tool_calls", [])
        if len(calls) != 1 + len(others):  # A malformed call has a result too, and templates write none without a call.
            calls = [tool_call("unknown", {})] * (1 + len(others))
        system = [message for message in messages[:1] if message["role"] == "system"]
        reply: Message = {"role": "assistant", "content": "", "tool_calls": calls}
        turns = self._escape([*system, QUESTION, reply if first["role"] == "tool" else ANSWER])
        turns += [{**first, "content": PLACEHOLDER + first["content"]}, *others]
        text = self.dialect.render(turns, self._escape(tools), add_generation_prompt=True, thinking=thinking)
        return self._input_ids([Span("".join(self._from_last_stop(text)))])[1:]

    @cached_property
    def closing_ids(self) -> list[int]:
        """The ids that the template writes after the stop token of the last reply."""
        after_reply = self.dialect.render([QUESTION, ANSWER]).rpartition(ANSWER["content"])[2]
        stop = self.dialect.stop_pattern.search(after_reply)
        return self._input_ids([Span(after_reply[stop.start() :])])[1:] if stop else []

    @property
    def supports_tools(self) -> bool:
        """Whether the template lists tools, and writes calls that can be read back."""
        return self.dialect.call_format is not None

    def require_tools(self) -> None:
        if not self.supports_tools:
            raise UserError(
                "This model's chat template has no place for tools. "
                "Leave them out, or fine-tune it on tool calls with `kindling sft`."
            )

    def _prepare(self, messages: Sequence[Message]) -> list[Message]:
        """Escape the messages. Reasoning that a reply has in its content is moved out, if the template needs that."""
        prepared = list(messages)
        for index, message in enumerate(messages):
            inline = message["role"] == "assistant" and INLINE_REASONING.match(message["content"])
            if inline and "reasoning_content" not in message and not self.dialect.keeps_inline_reasoning:
                prepared[index] = {**message, "reasoning_content": inline[1].strip(), "content": inline[2]}
        escaped: list[Message] = self._escape(prepared)
        return escaped

    def _from_last_stop(self, text: str) -> tuple[str, str]:
        """Return the last stop token before PLACEHOLDER, and all the text after that token."""
        stops = list(self.dialect.stop_pattern.finditer(text, 0, max(text.find(PLACEHOLDER), 0)))
        if not stops:
            raise UserError("The model's chat template does not write a message after the end of a reply.")
        return stops[-1][0], text[stops[-1].end() :].replace(PLACEHOLDER, "")

    def _sequences(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema], joined_from: int | None = None
    ) -> list[list[Span]]:
        """Split a conversation into sequences in which each reply follows the exact prompt that it has at inference.

        Replies share a sequence as long as each prompt extends the text so far. A new sequence starts where the
        template rewrites earlier turns, for example to drop their reasoning, but none from `joined_from` on.
        """
        sequences: list[list[Span]] = [[]]
        last_reply = 0
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index == 0:
                continue
            prompt, reply = self.dialect.split_reply(messages[: index + 1], tools)
            if extended := _extend(sequences[-1], prompt):
                sequences[-1] = extended
            elif joined_from is not None and index >= joined_from:
                marked = list(messages[: index + 1])
                following = marked[last_reply + 1]
                marked[last_reply + 1] = {**following, "content": PLACEHOLDER + following["content"]}
                _, between = self._from_last_stop(self.dialect.split_reply(marked, tools)[0])
                sequences[-1].append(Span(between))
            else:
                sequences.append([Span(prompt)])
            last_reply = index
            has_content = bool(message["content"].strip() or message.get("tool_calls"))
            sequences[-1].append(Span(reply, in_loss=has_content and message.get("weight") != 0))
        return sequences

    def _input_ids(self, spans: list[Span]) -> list[int]:
        return self.encode([spans])[0].input_ids

    def _segments(self, spans: list[Span]) -> Iterator[tuple[str, SegmentKind, bool]]:
        """Split spans at their control tokens. Yield each segment's text, its kind, and whether it is in the loss."""
        starts_text = not spans[0].in_loss  # A reply always continues its prompt, even when it is encoded alone.
        strips_text = False  # Some control tokens, such as Phi-3's, take in the white space beside them.
        for span in spans:
            pieces = self.dialect.control_pattern.split(span.text)
            for index, text in enumerate(pieces):
                if index % 2:  # The split alternates between text and control tokens.
                    yield text, "control", span.in_loss
                    starts_text = self.tokenizer.spaces_after_control
                    strips_text = text in self._strips_right
                    continue
                if strips_text:
                    text = text.lstrip()
                if index + 1 < len(pieces) and pieces[index + 1] in self._strips_left:
                    text = text.rstrip()
                if text:
                    yield text.replace(ESCAPE, ""), "start" if starts_text else "continuation", span.in_loss
                    starts_text = strips_text = False

    def _escape(self, value: Any) -> Any:
        """Return a copy of a JSON-like value, with ESCAPE inserted into every control token in its strings."""
        if isinstance(value, str):
            if not is_valid_text(value):
                raise UserError("The text holds half of a surrogate pair, which is not a character. Remove it.")
            return self.dialect.control_pattern.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(item) for item in value]
        return value


def _extend(spans: list[Span], text: str) -> list[Span] | None:
    """Return `spans` plus a span for the rest of `text`, or None if `text` does not begin with them."""
    prefix = "".join(span.text for span in spans)
    if not text.startswith(prefix):
        return None
    return [*spans, Span(text[len(prefix) :])]
