"""Run a GGUF file in llama.cpp, and check its tokens, probabilities and answers against the model's."""

import logging
import math
import re
import unicodedata
from pathlib import Path
from typing import Any

from ....base.errors import UserError
from ....base.wording import plural
from ....chat.conversation import Assistant
from ....device.memory import free_memory
from ....device.settings import DeviceSettings
from ....formats.gguf.pre_tokenizers import why_combining_marks_differ
from ....formats.gguf.support import family_of, gguf_context
from ....formats.gguf.vocabulary import adds_space_prefix
from ....formats.saved_model import SavedModel
from ....model.inference.sampling import Sampling
from ....model.layer_by_layer import reference_log_probs
from ....model.loading import load_saved
from ....text.messages import Message, excerpt, with_default_system
from ....text.renderer import Renderer
from ....text.tokenizer import Tokenizer
from ....trainer.run.data_sample import prompts_to_check
from .llama_cpp import LlamaServer, llama_server

log = logging.getLogger(__name__)

MAX_FLOAT_KL = 0.02  # Rounding error stays far below this, and a misplaced tensor goes far above it.
WARNING_KL = 0.25  # Quantization that costs more than this gets a warning.
MAX_TOKENS = 64  # Answers are compared this far.
TOP_K = 100  # llama.cpp reports this many probabilities. The rest count as one token, so the KL is a close lower bound.
MAX_POSITIONS = 128  # The next-token distributions are compared along this many tokens of the story.
PAST_WINDOW = 16  # If the story fits in the sliding window, this many positions are compared beyond that as well.
LONGEST_WINDOW = 1024  # It would take too long to get past a larger one.
MAX_CONTEXT = LONGEST_WINDOW + 2 * MAX_POSITIONS
REMEDY = "Nothing was written. To write it anyway, add --verify 0."

STORY = (
    "Once upon a time there was a curious fox named Ada. One Monday, Ada found a red kite in the garden. It belonged "
    "to Ben, who had looked for it all morning, so she carried it over the bridge and up the hill to his house. "
    '"Thank you!" said Ben. "Shall we fly it together?" The wind was strong, and the kite rose higher than the trees. '
    "They counted 12 birds and 3 clouds before it began to rain. Then they ran home, dried their coats by the fire, "
    "and talked about where they would go the next day. They were friends from that day on."
)
# Tokenizers are known to disagree on these.
EDGE_CASES = (
    "1234567 + 3.14159",
    "I'LL say we're done",
    "runs   of    spaces  \t\ttabs ",
    " leading space",
    "one\r\ntwo\n\n\nthree",
    "西游记：孙悟空大闹天宫。",
    "cafe\u0301 and caf\u00e9",
    "owls 🦉🦉",
    "# Title\n\n- `code()`",
)


def verify_gguf(saved: SavedModel, model: Path, adapter: Path | None, quant: str, is_quantized: bool) -> None:
    """Log how well llama.cpp, given these files, agrees with the model. Raise `UserError` if a file is wrong."""
    with llama_server(model, adapter, _server_context(saved)) as server:
        _compare(saved, server, quant, is_quantized)
        _check_answers(saved, server)


def _server_context(saved: SavedModel) -> int:
    return min(MAX_CONTEXT + len(saved.tokenizer.encode(saved.lineage.system or "")), gguf_context(saved.config)[0])


def _compare(saved: SavedModel, server: LlamaServer, quant: str, is_quantized: bool) -> None:
    """Compare the server's token ids and probabilities with ours."""
    tokenizer = saved.tokenizer
    texts = _tokenizer_test_texts(tokenizer)
    adds_space = adds_space_prefix(tokenizer, saved.lineage.chats)
    if adds_space and tokenizer.encode(" a") == tokenizer.encode("a"):
        texts = [text.lstrip(" ") for text in texts]  # llama.cpp adds its space even to a text that has one.
    for text in texts:
        if server.tokenize(text) != tokenizer.encode(text, continuing=not adds_space):
            raise UserError(f"llama.cpp gives other token ids for {text[:60]!r}. {REMEDY}")

    prompt = tokenizer.start_of_text or [tokenizer.end_of_text]
    if saved.lineage.chats:
        question: list[Message] = [{"role": "user", "content": "Tell me a story about a fox."}]
        renderer = Renderer(tokenizer)
        prompt = renderer.prompt(question)
        messages = with_default_system(question, saved.lineage.system)
        server_prompt = server.call("/apply-template", {"messages": question})["prompt"]
        if server.tokenize(server_prompt, as_prompt=True) != renderer.prompt(messages):
            log.warning(
                "llama.cpp turns a conversation into other token ids than training did, so its replies may differ."
            )

    input_ids, positions = _test_positions(saved, prompt)
    forced_token = tokenizer.encode("a")[0]
    top1_matches = 0
    kls = []
    for position, log_probs in zip(positions, reference_log_probs(saved, input_ids, positions), strict=True):
        top_ids, server_probs = _top_probs(server, input_ids[: position + 1], forced_token)
        top1_matches += top_ids[0] == int(log_probs.argmax())
        kls.append(kl_divergence(log_probs[top_ids].exp().tolist(), server_probs))
    kl = max(sum(kls) / len(kls), 0.0)  # In this order, NaN stays NaN.
    summary = (
        f"the same top token at {top1_matches} of {plural(len(kls), 'position')}; "
        f"KL from float32 {kl:.6f} nats per token"
    )
    if not is_quantized and not kl <= MAX_FLOAT_KL:  # Written this way, NaN fails too.
        raise UserError(f"llama.cpp computes something else from this file: {summary}. {REMEDY}")
    log.info(f"Verified in llama.cpp: the same token ids for all {len(texts)} test texts; {summary}")
    if kl > WARNING_KL:
        log.warning(f"This model loses a lot of accuracy at {quant}. Small models do better at q8_0 or f16.")


def kl_divergence(p: list[float], q: list[float]) -> float:
    """Return KL(p || q), counting the probability that the lists leave out as one more outcome.

    That remainder is clamped to 1e-4, because below that it is mostly rounding error.
    """
    p = [*p, max(1 - sum(p), 1e-4)]
    q = [*q, max(1 - sum(q), 1e-4)]
    return sum(p_i * math.log(p_i / max(q_i, 1e-45)) - p_i + q_i for p_i, q_i in zip(p, q, strict=True) if p_i > 0)


def _tokenizer_test_texts(tokenizer: Tokenizer) -> list[str]:
    """Return a story, the edge cases, and a text made of up to 2,000 of the vocabulary's own tokens."""
    ascii_tokens = [token.decode() for token in tokenizer.token_bytes if re.fullmatch(rb"[ -~\n]+", token)]
    stride = len(ascii_tokens) // 2000 + 1
    texts = [STORY, *EDGE_CASES, "".join(ascii_tokens[::stride])]
    if why_combining_marks_differ(tokenizer):  # The export has already warned of this difference.
        texts = [unicodedata.normalize("NFC", text) for text in texts]
    return texts


def _test_positions(saved: SavedModel, prompt: list[int]) -> tuple[list[int], list[int]]:
    """Return the prompt with the story after it, and the positions at which to compare the next token."""
    story = saved.tokenizer.encode(STORY, continuing=True)
    room = _server_context(saved) - 2
    end = min(room, len(prompt) + min(len(story), MAX_POSITIONS))
    positions = list(range(len(prompt) - 1 if len(prompt) < room else 0, end))
    window = family_of(saved.config)[1].get("sliding_window") or 0
    if end - PAST_WINDOW < window <= LONGEST_WINDOW and window + MAX_POSITIONS <= room:
        end = window + MAX_POSITIONS
        positions += range(max(positions[-1] + 1, end - PAST_WINDOW), end)
    return (prompt + story * (end // len(story) + 1))[:end], positions


def _top_probs(server: LlamaServer, input_ids: list[int], forced_token: int) -> tuple[list[int], list[float]]:
    """Return the ids and probabilities of llama.cpp's most likely next tokens.

    llama.cpp reports nothing if it samples part of a character, so a logit bias forces a complete one. The bias does
    not affect the probabilities that it reports.
    """
    bias = [[forced_token, 1000]]
    request = {"prompt": input_ids, "n_predict": 1, "n_probs": TOP_K, "temperature": 0, "logit_bias": bias}
    top = server.call("/completion", request)["completion_probabilities"][0]["top_logprobs"]
    return [entry["id"] for entry in top], [math.exp(entry["logprob"]) for entry in top]


def _check_answers(saved: SavedModel, server: LlamaServer) -> None:
    """Put the model's own data to the server as a chat client would, and log the answers that differ from ours."""
    lineage = saved.lineage
    if not (lineage.chats and (sample := prompts_to_check(saved.path, lineage.system))):
        return
    renderer = Renderer(saved.tokenizer)
    room = _server_context(saved) - MAX_TOKENS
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
