"""Put a model's own data to its export, as a chat client would, and report the answers that differ from Kindling's."""

import logging
from collections.abc import Sequence
from typing import Any

from ....base.errors import UserError
from ....base.wording import plural
from ....chat.conversation import Assistant
from ....device.memory import free_memory
from ....device.settings import DeviceSettings
from ....formats.saved_model import SavedModel
from ....model.inference.sampling import Sampling
from ....model.loading import load_saved
from ....text.messages import Message, excerpt, with_default_system
from ....text.renderer import Renderer
from .llama_cpp import LlamaServer
from .verify import server_context

log = logging.getLogger(__name__)

MAX_TOKENS = 64  # Answers are compared this far.


def check_answers(saved: SavedModel, server: LlamaServer, sample: Sequence[list[Message]]) -> None:
    """Log how many of the sample's prompts the server answers otherwise than `kindling chat` does."""
    if not sample:
        return
    lineage = saved.lineage
    renderer = Renderer(saved.tokenizer)
    room = server_context(saved) - MAX_TOKENS
    prompts = [each for each in sample if renderer.prompt_length(with_default_system(each, lineage.system)) < room]
    runtime = DeviceSettings().runtime()
    if not prompts or 1.5 * saved.config.parameters() * runtime.dtype.itemsize > free_memory(runtime.device):
        cause = "it does not fit in memory here" if prompts else f"its prompts are longer than {room:,} tokens"
        log.info(f"The answers to the model's own data were not compared, because {cause}.")
        return

    assistant = Assistant(load_saved(saved, runtime), Sampling(temperature=0, max_new_tokens=MAX_TOKENS))
    answers = assistant.answer_all([with_default_system(prompt, lineage.system) for prompt in prompts])
    ours = [_text(dict(answer.messages[0])) for answer in answers]
    theirs = [_ask(server, prompt, lineage.is_greedy) for prompt in prompts]
    changed = [index for index in range(len(prompts)) if ours[index] != theirs[index]]
    report = f"Asked {plural(len(prompts), 'prompt')} of the model's own data as a chat client would"
    report += f"{'' if lineage.is_greedy else ', at temperature 0'}: {plural(len(changed), 'answer')} changed."
    if not (changed and lineage.is_greedy):  # Free text may part at any two tokens that are nearly tied.
        log.info(report)
        return
    first = changed[0]
    remedy = "A wider --quant changes fewer."
    if lineage.labels and theirs[first] not in lineage.labels:
        remedy = "That is no label. To rule such replies out, give llama.cpp the export's --grammar-file."
    log.warning(
        f"{report} {excerpt(prompts[first][-1]['content'])} gets {excerpt(theirs[first])}, "
        f"where Kindling gives {excerpt(ours[first])}. {remedy}"
    )


def _ask(server: LlamaServer, prompt: list[Message], is_greedy: bool) -> str:
    """Return the server's answer. A greedy model is sent no temperature, since its file has to supply that."""
    request = {"messages": prompt, "max_tokens": MAX_TOKENS} | ({} if is_greedy else {"temperature": 0})
    try:
        return _text(server.call("/v1/chat/completions", request)["choices"][0]["message"])
    except UserError as error:  # llama.cpp fails on a reply that it cannot parse, and a client would see that too.
        return str(error)


def _text(message: dict[str, Any]) -> str:
    return " ".join(filter(None, ((message.get(part) or "").strip() for part in ("reasoning_content", "content"))))
