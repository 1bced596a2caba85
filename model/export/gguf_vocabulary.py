"""A tokenizer in GGUF's terms. llama.cpp knows each split rule by a name, and normalises nothing."""

import json
import logging
import re
from typing import Any

from gguf import GGUFWriter, TokenType

from ...device.errors import UserError
from ..renderer import Renderer
from ..tokenizer import SPACE_MARK, Tokenizer
from ..vocabulary import SPLIT_RULE

log = logging.getLogger(__name__)

# llama.cpp's name for each sequence of steps, and whether it then takes a word that is in the vocabulary whole.
SPLIT_RULES = {
    ((SPLIT_RULE, "bytes"), False): "qwen2",
    ((SPLIT_RULE.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), "bytes"), True): "llama-bpe",
    (("digits", "gpt-2"), False): "smollm",
    (("gpt-2",), False): "gpt-2",
}


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, rows: int, chats: bool) -> None:
    """`rows` is the embedding's, which may exceed the number of tokens."""
    tokens = tokenizer.tokens + [f"[PAD{index}]" for index in range(len(tokenizer), rows)]
    merges = [
        merge.split(" ") if isinstance(merge, str) else merge for merge in tokenizer.definition["model"]["merges"]
    ]
    if tokenizer.is_byte_level:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(split_rule_name(tokenizer))
        writer.add_token_merges([" ".join(merge) for merge in merges])
    else:
        # llama.cpp joins the neighbours whose joint piece scores highest, so an earlier merge must score higher.
        scores = {"".join(merge): -float(rank) for rank, merge in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([scores.get(token, -1e9) for token in tokens])
        writer.add_add_space_prefix(_adds_space(tokenizer))
    writer.add_token_list(tokens)
    writer.add_token_types(_token_types(tokenizer, tokens))

    # Left out, the first two would default to ordinary tokens.
    bos = tokenizer.role_id("bos")
    writer.add_bos_token_id(tokenizer.end_of_text if bos is None else bos)
    writer.add_eos_token_id(tokenizer.stop_ids[0])
    for role, add in (("pad", writer.add_pad_token_id), ("unk", writer.add_unk_token_id)):
        if (token := tokenizer.role_id(role)) is not None:
            add(token)
    writer.add_add_bos_token(adds_bos(tokenizer, chats))
    if tokenizer.template:
        writer.add_chat_template(tokenizer.template)


def adds_bos(tokenizer: Tokenizer, chats: bool) -> bool:
    """llama.cpp's BOS replaces the one that a template opens with. Without one there, it would be one too many."""
    if not (tokenizer.start_of_text and chats):
        return bool(tokenizer.start_of_text)
    return Renderer(tokenizer).prompt([{"role": "user", "content": "?"}])[:1] == tokenizer.start_of_text


def split_rule_name(tokenizer: Tokenizer) -> str:
    normalisers = [step["type"] for step in _steps(tokenizer.definition.get("normalizer"))]
    if normalisers == ["NFC"]:
        log.warning("This tokenizer joins letters with their accents (NFC) and llama.cpp does not: ids differ there.")
    elif normalisers:
        raise _unknown(f"the normaliser {', '.join(normalisers)}")
    steps = tuple(map(_describe, _steps(tokenizer.definition["pre_tokenizer"])))
    key = (steps, bool(tokenizer.definition["model"].get("ignore_merges")))
    if key not in SPLIT_RULES:
        raise _unknown(f"the split rule {' then '.join(steps)}{' with ignore_merges' * key[1]}")
    return SPLIT_RULES[key]


def _describe(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "gpt-2" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(rule)}, "behavior": "Isolated", "invert": False}:
            return rule
    return json.dumps(step)


def _adds_space(tokenizer: Tokenizer) -> bool:
    for step in (*_steps(tokenizer.definition.get("normalizer")), *_steps(tokenizer.definition.get("pre_tokenizer"))):
        marks_spaces = step["type"] in ("Prepend", "Replace", "Metaspace") and SPACE_MARK in step.values()
        if not marks_spaces or step.get("split"):
            raise _unknown(f"the step {json.dumps(step, ensure_ascii=False)[:200]}")
    return tokenizer.encode("a") != tokenizer.encode("a", continuing=True)


def _steps(pipeline: dict[str, Any] | None) -> list[dict[str, Any]]:
    if pipeline is None or pipeline["type"] != "Sequence":
        return [pipeline] if pipeline else []
    return [
        step for inner in pipeline.get("normalizers") or pipeline.get("pretokenizers") or [] for step in _steps(inner)
    ]


def _token_types(tokenizer: Tokenizer, tokens: list[str]) -> list[TokenType]:
    """llama.cpp hides control tokens from its output, and shows user-defined ones such as <think>."""
    types = [TokenType.UNUSED] * len(tokens)
    for token, index in tokenizer.definition["model"]["vocab"].items():
        is_byte = not tokenizer.is_byte_level and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
        types[index] = TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in tokenizer.definition["added_tokens"]:
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if not tokenizer.is_byte_level and (unknown := tokenizer.role_id("unk")) is not None:
        types[unknown] = TokenType.UNKNOWN
    return types


def _unknown(what: str) -> UserError:
    return UserError(
        f"llama.cpp has no name that Kindling knows for this tokenizer, which uses {what}, so a GGUF would give "
        "other token ids. Export with --format transformers instead."
    )
