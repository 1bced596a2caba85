"""Write a tokenizer into a GGUF file, and rebuild one from a file, so that it gives the ids that llama.cpp gives."""

import json
import logging
import re
from typing import Any

import tokenizers
from gguf import GGUFWriter, TokenType
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from ...base.errors import UserError
from ...text.renderer import Renderer
from ...text.template import without_defaults
from ...text.tokenizer import SPACE_MARK, STOP_TOKENS, Tokenizer
from ...text.tokenizer_files import ADDED_TOKEN_DEFAULTS
from ...text.vocabulary import sentencepiece_merges
from .pre_tokenizers import PRE_TOKENIZERS, pre_tokenizer_name, why_combining_marks_differ

log = logging.getLogger(__name__)

# In a model with such a name, llama.cpp drops the white space after every added token but these three.
PHI_3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
NEVER_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")
# llama.cpp finds Gemma 4's thoughts and tool calls by these, so they must show in its output.
SHOWN_TOKENS = '<|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>'.split()
ROLE_KEYS = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}
# Some files mark the end of a turn as an ordinary added token. Gemma's </s> is one, since it is an HTML tag.
ALWAYS_CONTROL = set(STOP_TOKENS) - {"</s>"}
SENTENCEPIECE_DEFAULTS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True}


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, vocab_size: int, is_chat_model: bool) -> None:
    """Add the tokenizer and its chat template. `vocab_size` is the model's, which may exceed the number of tokens."""
    tokens = tokenizer.tokens + [f"[PAD{index}]" for index in range(len(tokenizer), vocab_size)]
    merges = [
        merge.split(" ") if isinstance(merge, str) else merge for merge in tokenizer.definition["model"]["merges"]
    ]
    add_bos = adds_bos(tokenizer, is_chat_model)
    adds_space = adds_space_prefix(tokenizer, is_chat_model)
    if _has_leading_space(tokenizer) and not adds_space:
        log.warning(
            "This tokenizer adds a space before plain text, but none after a control token. llama.cpp adds both or "
            "neither. The file has neither, which suits conversations: begin any other prompt with a space."
        )
    if tokenizer.is_byte_level:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(str(pre_tokenizer_name(tokenizer)))
        writer.add_token_merges([" ".join(merge) for merge in merges])
        if reason := why_combining_marks_differ(tokenizer):
            log.warning(f"{reason}, so combining accents will differ.")
    elif writer.arch == "gemma4" and add_bos and not adds_space:  # llama.cpp assumes both of this kind.
        writer.add_tokenizer_model("gemma4")
        writer.add_token_merges([" ".join(merge) for merge in merges])
        writer.add_add_space_prefix(False)
    else:
        # llama.cpp merges the pair whose result has the highest score, so an earlier merge must score higher.
        scores = {"".join(merge): -float(rank) for rank, merge in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([scores.get(token, -1e9) for token in tokens])
        writer.add_add_space_prefix(adds_space)
    writer.add_token_list(tokens)
    writer.add_token_types(_token_types(tokenizer, tokens))

    # BOS and EOS are always written, because llama.cpp would otherwise use ordinary tokens for them.
    bos = tokenizer.role_id("bos")
    writer.add_bos_token_id(tokenizer.end_of_text if bos is None else bos)
    writer.add_eos_token_id(tokenizer.stop_ids[0])
    unusual_stops = [index for index in tokenizer.stop_ids[1:] if tokens[index] not in STOP_TOKENS]
    for add_stop, index in zip((writer.add_eot_token_id, writer.add_eom_token_id), unusual_stops, strict=False):
        add_stop(index)
    if (pad := tokenizer.role_id("pad")) is not None:
        writer.add_pad_token_id(pad)
    if (unk := tokenizer.role_id("unk")) is not None:
        writer.add_unk_token_id(unk)
    writer.add_add_bos_token(add_bos)
    if tokenizer.template:
        writer.add_chat_template(tokenizer.template)


def adds_bos(tokenizer: Tokenizer, is_chat_model: bool) -> bool:
    """Return whether llama.cpp should put a BOS token before the prompt.

    Its BOS replaces one that the chat template starts with. If the template has none, it would be an extra token.
    """
    if not tokenizer.start_of_text:
        return False
    if not is_chat_model:
        return True
    return Renderer(tokenizer).prompt([{"role": "user", "content": "?"}])[:1] == tokenizer.start_of_text


def adds_space_prefix(tokenizer: Tokenizer, is_chat_model: bool) -> bool:
    """Return whether llama.cpp should put a space before the prompt, and after each control token in it."""
    return _has_leading_space(tokenizer) and (tokenizer.spaces_after_control or not is_chat_model)


def _has_leading_space(tokenizer: Tokenizer) -> bool:
    return tokenizer.encode("a") != tokenizer.encode("a", continuing=True)


def name_for_tokenizer(name: str, tokenizer: Tokenizer) -> str:
    """Return the model's name, with "Phi-3" in it if and only if llama.cpp should treat white space as Phi-3 does."""
    strips = any(token.get("rstrip") for token in tokenizer.definition["added_tokens"])
    if strips and {*NEVER_STRIPPING, "</s>"} <= set(tokenizer.tokens):
        return name if PHI_3_NAME.search(name) else f"{name} (Phi-3)"
    return PHI_3_NAME.sub(r"\1 \2", name)


def _token_types(tokenizer: Tokenizer, tokens: list[str]) -> list[TokenType]:
    """Return each token's type. llama.cpp hides control tokens, and shows user-defined ones such as <think>."""
    types = [TokenType.UNUSED] * len(tokens)
    for token, index in tokenizer.definition["model"]["vocab"].items():
        is_byte = not tokenizer.is_byte_level and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
        types[index] = TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in tokenizer.definition["added_tokens"]:
        if added["special"] and added["content"] not in SHOWN_TOKENS:
            types[added["id"]] = TokenType.CONTROL
        elif SPACE_MARK in added["content"] and not tokenizer.is_byte_level:
            types[added["id"]] = TokenType.NORMAL  # Gemma's runs of spaces would otherwise be printed as marks.
        else:
            types[added["id"]] = TokenType.USER_DEFINED
    unk = tokenizer.role_id("unk")
    if unk is not None and not tokenizer.is_byte_level:
        types[unk] = TokenType.UNKNOWN
    return types


def read_tokenizer(keys: dict[str, Any]) -> Tokenizer:
    """Return the tokenizer and chat template in a file's keys. Raise `KeyError` if one that is needed is missing."""
    vocabulary = {key.removeprefix("tokenizer.ggml."): value for key, value in keys.items()}
    kind = keys["tokenizer.ggml.model"]
    if kind not in ("gpt2", "llama", "gemma4"):
        raise _unknown(f"its tokenizer is of the kind {kind!r}")
    if kind == "llama":
        vocabulary = SENTENCEPIECE_DEFAULTS | {"add_space_prefix": True} | vocabulary
    tokens = keys["tokenizer.ggml.tokens"]
    types = keys["tokenizer.ggml.token_type"]

    def named(role: str) -> str | None:
        index = vocabulary.get(f"{role}_token_id")
        return tokens[index] if index is not None and 0 <= index < len(tokens) else None

    roles = {f"{role}_token": token for role, key in ROLE_KEYS.items() if (token := named(key))}
    if "eos_token" not in roles:
        raise KeyError("tokenizer.ggml.eos_token_id")
    stop_tokens = tuple(filter(None, map(named, ("eot", "eom"))))
    control = {*roles.values(), *stop_tokens}
    strips = bool(PHI_3_NAME.search(keys.get("general.name", "")))

    backend = _byte_level(vocabulary) if kind == "gpt2" else _sentencepiece(vocabulary, roles.get("unk_token"))
    # Those of llama.cpp's pre-tokenizers that ignore merges also add BOS by default.
    if "bos_token" in roles and vocabulary.get("add_bos_token", backend.model.ignore_merges):
        bos = {"id": "bos", "ids": [vocabulary["bos_token_id"]], "tokens": [roles["bos_token"]]}
        backend.post_processor = processors.TemplateProcessing(single="bos $A", special_tokens=[bos])
    definition = json.loads(backend.to_str())
    for index, (token, token_type) in enumerate(zip(tokens, types, strict=True)):
        is_added = token_type == TokenType.USER_DEFINED
        is_control = token_type == TokenType.CONTROL or token in control or (is_added and token in ALWAYS_CONTROL)
        if is_control or is_added:
            options = {"special": is_control, "rstrip": strips and token not in NEVER_STRIPPING}
            definition["added_tokens"].append({"id": index, "content": token, **ADDED_TOKEN_DEFAULTS, **options})
    return Tokenizer(definition, roles, without_defaults(keys.get("tokenizer.chat_template")), stop_tokens=stop_tokens)


def _byte_level(vocabulary: dict[str, Any]) -> tokenizers.Tokenizer:
    name = vocabulary.get("pre")
    if name not in PRE_TOKENIZERS:
        raise _unknown(f"its pre-tokenizer is {name!r}" if name else "it names no pre-tokenizer")
    steps, ignore_merges = PRE_TOKENIZERS[name]
    named_steps = {
        "bytes": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        "gpt-2": pre_tokenizers.ByteLevel(add_prefix_space=False),
        "digits": pre_tokenizers.Digits(individual_digits=True),
    }
    backend = _bpe(vocabulary, _listed_merges(vocabulary), ignore_merges=ignore_merges)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [named_steps.get(step) or pre_tokenizers.Split(tokenizers.Regex(step), "isolated") for step in steps]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(vocabulary: dict[str, Any], unk_token: str | None) -> tokenizers.Tokenizer:
    if "merges" in vocabulary and vocabulary["model"] == "gemma4":
        merges = _listed_merges(vocabulary)
    else:
        pieces = zip(vocabulary["scores"], vocabulary["tokens"], vocabulary["token_type"], strict=True)
        best_first = sorted(pieces, key=lambda piece: -piece[0])
        merges = sentencepiece_merges([token for _, token, kind in best_first if kind == TokenType.NORMAL])
    backend = _bpe(vocabulary, merges, unk_token=unk_token, byte_fallback=True)
    normalizing = [normalizers.Replace(" ", SPACE_MARK)]
    decoding = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    adds_space = vocabulary.get("add_space_prefix")
    backend.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE_MARK)] * bool(adds_space) + normalizing)
    backend.decoder = decoders.Sequence(decoding + [decoders.Strip(" ", left=1)] * bool(adds_space))
    return backend


def _bpe(vocabulary: dict[str, Any], merges: list[tuple[str, str]], **options: Any) -> tokenizers.Tokenizer:
    """Return a BPE tokenizer. The placeholders that fill the vocabulary up to the embedding's size are left out."""
    types = vocabulary["token_type"]
    size = max(index for index, kind in enumerate(types) if kind != TokenType.UNUSED) + 1
    ids = {token: index for index, token in enumerate(vocabulary["tokens"][:size])}
    usable = [(left, right) for left, right in merges if left in ids and right in ids and left + right in ids]
    return tokenizers.Tokenizer(models.BPE(ids, usable, **options))


def _listed_merges(vocabulary: dict[str, Any]) -> list[tuple[str, str]]:
    return [(left, right) for left, _, right in (merge.partition(" ") for merge in vocabulary["merges"])]


def _unknown(what: str) -> UserError:
    return UserError(f"{what}, so Kindling cannot give its token ids. Use the transformers folder that it came from.")
