"""Write a Modelfile for Ollama.

Recent Ollama releases use the GGUF's own Jinja template when that can do more. Older ones need a Go template.
chatml.gotmpl is a translation of Kindling's template. For any other template, a Go version without tools is derived
from the text that the Jinja template writes around each turn.
"""

import logging
import re
from importlib import resources
from pathlib import Path

from ...device.errors import UserError
from ..gguf.vocabulary import adds_bos
from ..inference.sampling import Sampling
from ..io.folder import SavedModel
from ..text.messages import Message, Role
from ..text.renderer import Renderer
from ..text.replacement import with_default_template
from ..text.tokenizer import END_OF_TURN

log = logging.getLogger(__name__)

MAX_CONTEXT = 4096  # Not counting the system prompt. Ollama reserves memory for the whole context.
PLACEHOLDER = "KindlingMark"  # This stands in for a message's content.
GO_ESCAPES = {"\\": r"\\", '"': r"\x22", "\n": r"\n"}


def modelfile(saved: SavedModel, model: Path, adapter: Path | None, sampling: Sampling) -> str:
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
        if control := next((token for token in saved.tokenizer.control if token in system), None):
            log.warning(f"The system prompt has {control}. It is text in Kindling, but a control token in Ollama.")
    lines += [
        f"PARAMETER temperature {sampling.temperature:g}",
        f"PARAMETER top_p {sampling.top_p}",
        "PARAMETER repeat_penalty 1",
        f"PARAMETER num_ctx {min(saved.config.max_position_embeddings, context)}",
    ]
    if sampling.temperature == 0:  # Ollama's OpenAI route uses a temperature of 1 if a request names none.
        lines.append("PARAMETER top_k 1")
    lines += [f"PARAMETER stop {_go_string(saved.tokenizer.tokens[token])}" for token in saved.tokenizer.stop_ids]
    return "\n".join(lines) + "\n"


def modelfile_path(output: Path) -> Path:
    """Return the path of `Modelfile` beside `output`, or of NAME.Modelfile if that one belongs to another model."""
    default = output.with_name("Modelfile")
    if not default.exists() or f'"./{output.name}"' in default.read_text(encoding="utf-8", errors="replace"):
        return default
    return output.with_suffix(".Modelfile")


def is_ours(path: Path) -> bool:
    """Return whether a file has the lines that `modelfile` writes, even if their values have been edited."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return text.startswith('FROM "./') and "\nPARAMETER num_ctx " in text


def go_template(saved: SavedModel) -> str:
    """Return a Go template that writes the same prompt as the model's Jinja template."""
    if saved.tokenizer.template == with_default_template(saved.tokenizer).template:
        translation = resources.files(__package__).joinpath("chatml.gotmpl").read_text(encoding="utf-8")
        translation = translation.replace(END_OF_TURN, saved.tokenizer.roles["eos_token"])
        return re.sub(r"\{\{ (\.System|\.Content) \}\}", lambda action: _write_text(action[1], saved), translation)
    before_first_user, before_assistant, before_user, generation_prompt = _separators(
        saved, "user", "assistant", "user"
    )
    try:
        before_system, after_system, _ = _separators(saved, "system", "user")
    except UserError:  # The template has no system role, so a system prompt starts the first user message.
        before_system = before_first_user
        after_system = "\n\n"
    # The text before a turn depends on its role and on the previous turn's.
    cases = {
        'if eq .Role "system"': before_system,
        'else if eq .Role "assistant"': before_assistant,
        'else if eq $last ""': before_first_user,
        'else if eq $last "system"': after_system,
        "else": before_user,
    }
    separator = "".join(_go_action(case) + _go_action(_go_string(text)) for case, text in cases.items())
    turn = separator + "{{ end }}" + _write_text(".Content", saved) + "{{ $last = .Role }}"
    return '{{ $last := "" }}{{ range .Messages }}' + turn + "{{ end }}" + _go_action(_go_string(generation_prompt))


def _separators(saved: SavedModel, *roles: Role) -> list[str]:
    """Return the text that the chat template writes before each of these turns, and after the last one."""
    messages: list[Message] = [{"role": role, "content": PLACEHOLDER} for role in roles]
    text = Renderer(saved.tokenizer).text(messages, add_generation_prompt=True)
    if adds_bos(saved.tokenizer, is_chat_model=True):
        text = text.removeprefix(saved.tokenizer.roles["bos_token"])
    if text.count(PLACEHOLDER) != len(roles):
        raise UserError(
            "The model's chat template does not write each turn once, so it cannot be converted for Ollama."
        )
    return text.split(PLACEHOLDER)


def _quotable(text: str) -> str:
    """Return the nearest text that a Modelfile's string can hold.

    That string has no escapes. Three quotes can end it, and Ollama drops unprintable characters from it, among which
    are the no-break space and the zero-width joiner.
    """
    kept = (char if char.isprintable() or char in "\n\t" else " " if char.isspace() else "" for char in text)
    return "".join(kept).replace('"""', "'''")


def _write_text(field: str, saved: SavedModel) -> str:
    """Return Go code that writes a message's text. It restores a system prompt that SYSTEM cannot hold exactly."""
    system = saved.lineage.system
    if not system or _quotable(system) == system:
        return _go_action(field)
    condition = f"eq {field} {_go_string(_quotable(system))}"
    if field == ".Content":
        condition = f'and (eq .Role "system") ({condition})'
    return "".join(map(_go_action, (f"if {condition}", _go_string(system), "else", field, "end")))


def _go_action(code: str) -> str:
    return "{{ " + code + " }}"


def _go_string(text: str) -> str:
    """Return a Go string literal without quotes or unprintable characters inside, so a Modelfile can hold it."""
    escaped = (GO_ESCAPES.get(char, char if char.isprintable() else f"\\U{ord(char):08x}") for char in text)
    return '"' + "".join(escaped) + '"'
