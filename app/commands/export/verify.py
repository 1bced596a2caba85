"""Check a GGUF file against the model that it came from, by running it in llama.cpp."""

import math
import re
import unicodedata
from dataclasses import dataclass

from ....formats.gguf.pre_tokenizers import why_combining_marks_differ
from ....formats.gguf.support import family_of, gguf_context
from ....formats.gguf.vocabulary import adds_space_prefix
from ....formats.saved_model import SavedModel
from ....model.layer_by_layer import reference_log_probs
from ....text.messages import Message, with_default_system
from ....text.renderer import Renderer
from ....text.tokenizer import Tokenizer
from .llama_cpp import LlamaServer

TOP_K = 100  # llama.cpp reports this many probabilities. The rest count as one token, so the KL is a close lower bound.
MAX_POSITIONS = 128  # The next-token distributions are compared along this many tokens of the story.
PAST_WINDOW = 16  # If the story fits in the sliding window, this many positions are compared beyond that as well.
LONGEST_WINDOW = 1024  # It would take too long to get past a larger one.
MAX_CONTEXT = LONGEST_WINDOW + 2 * MAX_POSITIONS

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


@dataclass(frozen=True)
class Comparison:
    """How closely llama.cpp agrees with the original model."""

    num_texts: int
    mismatched_texts: list[str]  # The texts whose token ids differ.
    same_prompt: bool  # Whether llama.cpp's chat template gives a conversation the same ids.
    num_positions: int
    top1_matches: int  # The number of positions with the same most likely token.
    kl: float  # KL(float32 model || llama.cpp), in nats per token.


def server_context(saved: SavedModel) -> int:
    """Return the context length to give the server that `compare` will use."""
    return min(MAX_CONTEXT + len(saved.tokenizer.encode(saved.lineage.system or "")), gguf_context(saved.config)[0])


def compare(saved: SavedModel, server: LlamaServer) -> Comparison:
    """Compare the server's tokenizer, chat template and next-token distributions with the model's."""
    tokenizer = saved.tokenizer
    texts = _tokenizer_test_texts(tokenizer)
    adds_space = adds_space_prefix(tokenizer, saved.lineage.chats)
    if adds_space and tokenizer.encode(" a") == tokenizer.encode("a"):
        texts = [text.lstrip(" ") for text in texts]  # llama.cpp adds its space even to a text that has one.
    mismatched_texts = [
        text for text in texts if server.tokenize(text) != tokenizer.encode(text, continuing=not adds_space)
    ]

    if saved.lineage.chats:
        question: list[Message] = [{"role": "user", "content": "Tell me a story about a fox."}]
        renderer = Renderer(tokenizer)
        prompt = renderer.prompt(question)
        messages = with_default_system(question, saved.lineage.system)
        server_prompt = server.call("/apply-template", {"messages": question})["prompt"]
        same_prompt = server.tokenize(server_prompt, as_prompt=True) == renderer.prompt(messages)
    else:
        prompt = tokenizer.start_of_text or [tokenizer.end_of_text]
        same_prompt = True

    input_ids, positions = _test_positions(saved, prompt)
    forced_token = tokenizer.encode("a")[0]
    top1_matches = 0
    kls = []
    for position, log_probs in zip(positions, reference_log_probs(saved, input_ids, positions), strict=True):
        top_ids, server_probs = _top_probs(server, input_ids[: position + 1], forced_token)
        if top_ids[0] == int(log_probs.argmax()):
            top1_matches += 1
        kls.append(kl_divergence(log_probs[top_ids].exp().tolist(), server_probs))
    mean_kl = max(0.0, sum(kls) / len(kls))
    return Comparison(len(texts), mismatched_texts, same_prompt, len(kls), top1_matches, mean_kl)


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
    room = server_context(saved) - 2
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
