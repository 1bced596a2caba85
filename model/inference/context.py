"""Check that a prompt fits in a model's context window."""

import re

from ...base.errors import UserError
from ..language_model import LanguageModel

SAMPLE_CHARS = 300_000  # This much text is tokenized with no noticeable delay.


class PromptTooLong(UserError):
    def __init__(self, length: int | str, context: int) -> None:
        super().__init__(
            f"The prompt has {length} tokens, but this model's context is {context} tokens, reply included. Shorten it."
        )


def check_prompt(model: LanguageModel, prompt: list[int]) -> list[int]:
    """Return the prompt. Raise `UserError` if it is empty or leaves no room for a reply."""
    if not prompt:
        raise UserError("The prompt is empty. Give some text to continue.")
    if len(prompt) >= model.context:
        raise PromptTooLong(len(prompt), model.context)
    return prompt


def check_length(model: LanguageModel, text: str) -> None:
    """Reject a huge text by tokenizing only its beginning, since all of it would take seconds."""
    if len(text) > SAMPLE_CHARS:
        sample_tokens = len(model.tokenizer.encode(text[:SAMPLE_CHARS]))
        if sample_tokens > 2 * model.context:
            raise PromptTooLong(f"about {sample_tokens * len(text) // SAMPLE_CHARS}", model.context)


def document_prompt(model: LanguageModel, text: str) -> list[int]:
    """Return the prompt for continuing plain text. It starts the way that a document starts in pretraining."""
    tokenizer = model.tokenizer
    check_length(model, text)
    input_ids = tokenizer.start_of_text + tokenizer.encode(text)
    return input_ids or [tokenizer.end_of_text]


def raw_prompt(model: LanguageModel, text: str) -> list[int]:
    """Return the prompt for a text that a client may have rendered itself, in which control tokens are tokens."""
    tokenizer = model.tokenizer
    check_length(model, text)
    longest_first = sorted(tokenizer.control, key=len, reverse=True)
    first, *rest = re.split(f"({'|'.join(map(re.escape, longest_first))})", text)
    input_ids = tokenizer.encode(first)
    for control, after in zip(rest[::2], rest[1::2], strict=True):
        input_ids.append(tokenizer.control[control])
        input_ids += tokenizer.encode(after, continuing=not tokenizer.spaces_after_control)
    if input_ids[:1] != tokenizer.start_of_text:
        input_ids = tokenizer.start_of_text + input_ids
    return input_ids or [tokenizer.end_of_text]
