"""Give a model a chat template that can express its training data, in tokens that the model already knows."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import resources

from .dialect import QUESTION, Dialect, dialect_of
from .messages import Message, ToolSchema
from .template import CHATML
from .tokenizer import END_OF_TURN, START_OF_TURN, Tokenizer

EXTENSION = resources.files(__package__).joinpath("extension.jinja").read_text(encoding="utf-8")
OPEN_THINKING = "{% if add_generation_prompt and open_thinking %}{{ think_tags[0] }}{% endif %}"


def what_is_lost(dialect: Dialect, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> str | None:
    """Return what the template would drop or refuse in a conversation, or None if it can express all of it."""
    if not dialect.supports_replies:
        return "the replies"
    if tools and not dialect.call_format:
        return "the tools"
    for message in messages:
        calls = message.get("tool_calls", [])
        if calls and not dialect.call_format:
            return "the tools"
        if len(calls) > 1 and not dialect.supports_parallel_calls:
            return "the parallel tool calls"
        if calls and message["content"].strip() and not dialect.supports_text_with_calls:
            return "the text beside the tool calls"
        if "reasoning_content" in message and not dialect.supports_reasoning:
            return "the reasoning"
        if message["role"] == "system" and not dialect.supports_system:
            return "the system prompt"
    return None


def with_default_template(tokenizer: Tokenizer) -> Tokenizer:
    """Return the tokenizer with Kindling's chat template. It keeps the BOS and EOS tokens, which the model knows."""
    needs_bos = tokenizer.start_of_text and tokenizer.roles["bos_token"] != START_OF_TURN
    return replace(tokenizer, template="{{ bos_token }}" * bool(needs_bos) + default_template(tokenizer))


def default_template(tokenizer: Tokenizer) -> str:
    return CHATML.replace(END_OF_TURN, tokenizer.roles["eos_token"])


def has_added_reasoning(tokenizer: Tokenizer) -> bool:
    """Return whether it is Kindling that gave the template a place for reasoning, which the model may never use."""
    return (tokenizer.template or "").endswith((default_template(tokenizer), OPEN_THINKING))


def with_extended_template(tokenizer: Tokenizer) -> Tokenizer | None:
    """Return the tokenizer with tools, reasoning and a system prompt added to its own template.

    Return None if Kindling's template serves better: the model's own is ChatML too, or cannot write plain turns.
    """
    dialect = dialect_of(tokenizer)
    if not dialect.supports_replies:
        return None
    chatml_prompt = f"{START_OF_TURN}user\n{QUESTION['content']}{END_OF_TURN}\n{START_OF_TURN}assistant\n"
    if dialect.render([QUESTION], add_generation_prompt=True).endswith(chatml_prompt):
        return None
    think_tags = "none" if dialect.supports_reasoning else r"['<think>\n', '\n</think>\n\n']"
    header = f"{{%- set think_tags = {think_tags} %}}\n"
    header += f"{{%- set has_system_role = {str(dialect.supports_system).lower()} %}}\n"
    own = (tokenizer.template or "").removesuffix("\n")  # Jinja drops a template's last newline.
    footer = "" if dialect.supports_reasoning else OPEN_THINKING
    extended = replace(tokenizer, template=header + EXTENSION + own + footer)
    return extended if dialect_of(extended).supports_parallel_calls else None
