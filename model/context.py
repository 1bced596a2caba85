"""Whether a prompt fits a model's context."""

from ..device.errors import UserError
from .folder import LanguageModel

QUICKLY_TOKENISED = 300_000  # Characters.


class PromptTooLong(UserError):
    def __init__(self, length: int | str, context: int) -> None:
        super().__init__(
            f"The prompt has {length} tokens, but this model's context is {context} tokens, reply included. Shorten it."
        )


def check_prompt(model: LanguageModel, prompt: list[int]) -> list[int]:
    if not prompt:
        raise UserError("The prompt is empty. Give some text to continue.")
    if len(prompt) >= model.context:
        raise PromptTooLong(len(prompt), model.context)
    return prompt


def check_length(model: LanguageModel, text: str) -> None:
    """Refuse a huge text from its beginning, since tokenising all of it would take seconds."""
    if len(text) > QUICKLY_TOKENISED:
        start = len(model.tokenizer.encode(text[:QUICKLY_TOKENISED]))
        if start > 2 * model.context:
            raise PromptTooLong(f"about {start * len(text) // QUICKLY_TOKENISED}", model.context)


def document_prompt(model: LanguageModel, text: str) -> list[int]:
    """The prompt for continuing plain text: what comes before a document in pretraining, and then the text."""
    tokenizer = model.tokenizer
    check_length(model, text)
    return (tokenizer.start_of_text + tokenizer.encode(text)) or [tokenizer.end_of_text]
