"""Rebuild a tokenizer from a GGUF file's vocabulary, so that it gives the ids that llama.cpp gives."""

import json
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from ...base.errors import UserError
from ...text.template import without_defaults
from ...text.tokenizer import SPACE_MARK, STOP_TOKENS, Tokenizer
from ...text.tokenizer_files import ADDED_TOKEN_DEFAULTS
from ...text.vocabulary import sentencepiece_merges
from .pre_tokenizers import PRE_TOKENIZERS
from .vocabulary import NEVER_STRIPPING, PHI_3_NAME

ROLE_KEYS = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}
# Some files mark the end of a turn as an ordinary added token. Gemma's </s> is one, since it is an HTML tag.
ALWAYS_CONTROL = set(STOP_TOKENS) - {"</s>"}
SENTENCEPIECE_DEFAULTS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True}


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
        backend.post_processor = processors.TemplateProcessing(single="bos $A", special_tokens=[_bos(vocabulary)])
    definition = json.loads(backend.to_str())
    for index, (token, token_type) in enumerate(zip(tokens, types, strict=True)):
        is_added = token_type == TokenType.USER_DEFINED
        is_control = token_type == TokenType.CONTROL or token in control or (is_added and token in ALWAYS_CONTROL)
        if is_control or is_added:
            options = {"special": is_control, "rstrip": strips and token not in NEVER_STRIPPING}
            definition["added_tokens"].append({"id": index, "content": token, **ADDED_TOKEN_DEFAULTS, **options})
    return Tokenizer(definition, roles, without_defaults(keys.get("tokenizer.chat_template")), stop_tokens=stop_tokens)


def _bos(vocabulary: dict[str, Any]) -> dict[str, Any]:
    index = vocabulary["bos_token_id"]
    return {"id": "bos", "ids": [index], "tokens": [vocabulary["tokens"][index]]}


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
