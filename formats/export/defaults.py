"""Put a model's defaults into its chat template, so that any program renders the prompt that training did."""

import json
import re
from dataclasses import replace
from importlib import resources

from ...text.dialect import ANSWER, QUESTION, dialect_of
from ...text.template import DEFAULTS_END, DEFAULTS_START
from ...text.tokenizer import Tokenizer
from ..saved_model import SavedModel

DEFAULTS = resources.files(__package__).joinpath("defaults.jinja").read_text(encoding="utf-8")
THINKS_ON_REQUEST = "{%- set enable_thinking = open_thinking is defined and open_thinking %}\n"
WITHOUT_DATE = "{%- set date_string = kindling_undefined %}\n"  # llama.cpp passes today's, which training did not.
GRAMMAR_START = "# Kindling wrote these labels for llama.cpp's --grammar-file.\n"
JINJA_ESCAPES = str.maketrans({"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r"})  # llama.cpp knows few others.


def exported_tokenizer(saved: SavedModel, for_llama_cpp: bool = False) -> Tokenizer:
    """Return the tokenizer as it leaves Kindling. A model that only continues text gets no chat template."""
    lineage, tokenizer = saved.lineage, saved.tokenizer
    if not (tokenizer.template and (lineage.chats or saved.config.task != "text")):
        return replace(tokenizer, template=None)
    code = THINKS_ON_REQUEST if for_llama_cpp and was_tuned_with_thinking_off(saved) else ""
    if for_llama_cpp and lineage.stages and "date_string" in tokenizer.template:
        code += WITHOUT_DATE
    if lineage.system or lineage.labels:
        content = _jinja_text(lineage.system or "")
        if dialect_of(tokenizer).needs_parts:
            content = f"[{{'type': 'text', 'text': {content}}}]"
        system = f"{{'role': 'system', 'content': {content}}}" if lineage.system else ""
        code += f"{{%- set kindling_system = [{system}] %}}\n"
        code += f"{{%- set kindling_classifies = {str(bool(lineage.labels)).lower()} %}}\n" + DEFAULTS
    return replace(tokenizer, template=DEFAULTS_START + code + DEFAULTS_END + tokenizer.template) if code else tokenizer


def label_grammar(saved: SavedModel) -> str:
    """Return a GBNF grammar of a classifier's replies, as they were trained. A GGUF file has no place for one."""
    dialect = dialect_of(saved.tokenizer)
    chats = ([QUESTION, ANSWER | {"content": label}] for label in saved.lineage.labels)
    replies = (dialect.stop_pattern.split(dialect.split_reply(chat)[1])[0] for chat in chats)
    choices = " |\n".join(json.dumps(reply, ensure_ascii=False) for reply in replies)
    return GRAMMAR_START + "root ::= " + '" "? ' * dialect.reply_format.leading_space + f"(\n{choices}\n)\n"


def was_tuned_with_thinking_off(saved: SavedModel) -> bool:
    """Return whether it learned to answer a prompt that llama.cpp and Ollama would change by turning thinking on."""
    render = dialect_of(saved.tokenizer).render
    default, on, off = (render([QUESTION], (), True, thinking) for thinking in (None, True, False))
    return bool(saved.lineage.stages) and not saved.lineage.thinks and default == off != on


def _jinja_text(text: str) -> str:
    """Return an expression for the text. It is cut after each bracket, since programs search a template for marks."""
    pieces = re.split(r"(?<=[<\[{])", text)
    return "[" + ", ".join(f"'{piece.translate(JINJA_ESCAPES)}'" for piece in pieces) + "] | join"
