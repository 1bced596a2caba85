"""Write a Modelfile for Ollama.

Recent Ollama releases use the GGUF's own Jinja template when that can do more. Older ones need a Go template.
"""

import logging
from pathlib import Path
from typing import Any

from ...text.dialect import dialect_of
from ...text.replacement import has_added_reasoning
from ..gguf.support import gguf_context
from ..gguf.vocabulary import adds_bos
from ..saved_model import SavedModel
from .defaults import was_tuned_with_thinking_off
from .go_template import GoTemplate, go_string

log = logging.getLogger(__name__)

MAX_CONTEXT = 4096  # Not counting the system prompt. Ollama reserves memory for the whole context.


def modelfile(saved: SavedModel, model: Path, adapter: Path | None, sampling: dict[str, Any]) -> str:
    """Return the text of a Modelfile that makes Ollama prompt and sample the model as Kindling does."""
    lines = [f'FROM "./{model.name}"']
    if adapter:
        lines.append(f'ADAPTER "./{adapter.name}"')
    template = go_template(saved) if saved.lineage.chats else "{{ .Prompt }}"
    lines.append(f'TEMPLATE """{template}"""')
    context = MAX_CONTEXT
    if system := saved.lineage.system:
        lines.append(f'SYSTEM """{_quotable(system)}"""')
        context += len(saved.tokenizer.encode(system))
    lines += [
        f"PARAMETER temperature {sampling['temperature']:g}",
        f"PARAMETER top_p {sampling['top_p']}",
        "PARAMETER repeat_penalty 1",
        f"PARAMETER num_ctx {min(gguf_context(saved.config)[0], context)}",
    ]
    if sampling["temperature"] == 0:  # Ollama's OpenAI route uses a temperature of 1 if a request names none.
        lines.append("PARAMETER top_k 1")
    lines += [f"PARAMETER stop {go_string(saved.tokenizer.tokens[token])}" for token in saved.tokenizer.stop_ids]
    return "\n".join(lines) + "\n"


def modelfile_path(output: Path) -> Path:
    """Return the path of `Modelfile` beside `output`, or of NAME.Modelfile if that one belongs to another model."""
    default = output.with_name("Modelfile")
    named = output.with_name(output.name.removesuffix(".gguf") + ".Modelfile")
    if not default.is_file():
        return named if named.exists() else default
    own_lines = {f'{keyword} "./{output.name}"' for keyword in ("FROM", "ADAPTER")}
    return default if own_lines & {*default.read_text(encoding="utf-8", errors="replace").splitlines()} else named


def is_ours(path: Path) -> bool:
    """Return whether a file has the lines that `modelfile` writes, even if their values have been edited."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return text.startswith('FROM "./') and "\nPARAMETER num_ctx " in text


def go_template(saved: SavedModel) -> str:
    """Return a Go template that writes the same prompt as the model's Jinja template."""
    tokenizer = saved.tokenizer
    dialect = dialect_of(tokenizer)
    # Ollama thinks by default wherever it can, which would spoil a model that Kindling's template merely allows to.
    thinks = saved.lineage.thinks if has_added_reasoning(tokenizer) else dialect.supports_reasoning
    thinks &= not was_tuned_with_thinking_off(saved)
    bos = tokenizer.roles["bos_token"] if adds_bos(tokenizer, is_chat_model=True) else ""
    template = GoTemplate(tokenizer, thinks, bos)
    if dialect.call_format and not template.has_tools:
        log.info("In Ollama, this model's tools need a release that uses the GGUF file's own template.")
    return template.source(_system_expression(saved.lineage.system), classifies=bool(saved.lineage.labels))


def _quotable(text: str) -> str:
    """Return the nearest text that a Modelfile's string can hold.

    That string has no escapes. Three quotes can end it, and Ollama drops unprintable characters from it, among which
    are the no-break space and the zero-width joiner.
    """
    kept = (char if char.isprintable() or char in "\n\t" else " " if char.isspace() else "" for char in text)
    return "".join(kept).replace('"""', "'''")


def _system_expression(system: str | None) -> str:
    """Return Go code for the system prompt. It restores one that SYSTEM cannot hold exactly."""
    if not system or _quotable(system) == system:
        return ".System"
    return f"or (and (eq .System {go_string(_quotable(system))}) {go_string(system)}) .System"
