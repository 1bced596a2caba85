"""Fit a conversation into a model's context window."""

from bisect import bisect_left
from collections.abc import Sequence

from ..model.inference.context import PromptTooLong, check_length
from ..model.language_model import LanguageModel
from ..text.messages import Message, ToolSchema
from ..text.renderer import Renderer


class ContextWindow:
    """Measures prompts that offer these tools, and keeps room for a reply of `max_new_tokens`."""

    def __init__(self, model: LanguageModel, max_new_tokens: int, tools: Sequence[ToolSchema]) -> None:
        self.model = model
        self._renderer = Renderer(model.tokenizer)
        self._max_new_tokens = max_new_tokens
        self._tools = tools

    def fits(self, messages: Sequence[Message], limit: int | None = None) -> bool:
        """Return whether there is room to reply. The default limit is the length that the model was trained with."""
        limit = limit or self.model.lineage.length or self.model.context
        return self._renderer.prompt_length(messages, self._tools) <= limit - min(self._max_new_tokens, limit // 4)

    def check(self, messages: Sequence[Message]) -> None:
        """Raise `PromptTooLong` if no token could follow. It refuses a huge conversation without tokenizing it all."""
        check_length(self.model, self._renderer.text(messages, self._tools, add_generation_prompt=True))
        if (length := self._renderer.prompt_length(messages, self._tools)) >= self.model.context:
            raise PromptTooLong(length, self.model.context)

    def truncate(self, messages: list[Message]) -> list[Message]:
        """Drop the oldest exchanges until the rest fits. The system prompt and the last question stay."""
        check_length(self.model, messages[-1]["content"])
        starts = [index for index, message in enumerate(messages) if message["role"] == "user"] or [0]
        opening = messages[: starts[0]]
        first = bisect_left(starts[:-1], True, key=lambda start: self.fits(opening + messages[start:]))
        return opening + messages[starts[first] :]
