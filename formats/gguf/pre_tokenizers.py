"""The tokenizers that llama.cpp can reproduce. It knows a fixed set of pre-tokenizers by name, and no normalizer."""

import json
from typing import Any

from ...text.tokenizer import SPACE_MARK, Tokenizer
from ...text.vocabulary import PRE_TOKENIZER_REGEX

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA_3_REGEX = PRE_TOKENIZER_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
QWEN_3_5_REGEX = PRE_TOKENIZER_REGEX.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")


def _cased_regex(after_word: str, digits: str) -> str:
    """Return the regex of the pre-tokenizers that also split a word where its case changes."""
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{word}{after_word}" for word in (f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*"))
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"])


# By llama.cpp's name: the steps, as `_describe` gives them, and BPE's `ignore_merges`. The first name that fits is
# written. The later ones with the same steps occur in other people's files.
PRE_TOKENIZERS: dict[str, tuple[tuple[str, ...], bool]] = {
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), ((PRE_TOKENIZER_REGEX, "bytes"), False)),
    "qwen35": ((QWEN_3_5_REGEX, "bytes"), False),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2", "pixtral"), ((LLAMA_3_REGEX, "bytes"), True)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), ((LLAMA_3_REGEX, "bytes"), False)),
    "tekken": ((_cased_regex("", r"\p{N}"), "bytes"), True),
    "gpt-4o": ((_cased_regex(f"{CONTRACTIONS}?", r"\p{N}{1,3}"), "bytes"), False),
    **dict.fromkeys(("smollm", "refact", "starcoder"), (("digits", "gpt-2"), False)),
    **dict.fromkeys(("gpt-2", "olmo"), (("gpt-2",), False)),
}
SPLIT_AT_MARKS = ("tekken", "gpt-4o")  # llama.cpp's versions of these regexes lack \p{M}.


def pre_tokenizer_name(tokenizer: Tokenizer) -> str | None:
    """Return llama.cpp's name for a byte-level tokenizer's pre-tokenizer, or None if none is known."""
    signature = _signature(tokenizer)
    return next((name for name, known in PRE_TOKENIZERS.items() if known == signature), None)


def unsupported_step(tokenizer: Tokenizer) -> str | None:
    """Return the part of the tokenizer that llama.cpp lacks, if any. NFC changes so few texts that it is let pass."""
    model = tokenizer.definition["model"]
    if model["type"] != "BPE" or not (tokenizer.is_byte_level or model.get("byte_fallback")):
        return "BPE without byte fallback" if model["type"] == "BPE" else f"a {model['type']} model"
    normalizers = _steps(tokenizer.definition.get("normalizer"))
    if not tokenizer.is_byte_level:
        return _unsupported_sentencepiece_step(normalizers + _steps(tokenizer.definition.get("pre_tokenizer")))
    if normalizers and not _applies_nfc(tokenizer):
        return f"the normalizer {', '.join(step['type'] for step in normalizers)}"
    if pre_tokenizer_name(tokenizer):
        return None
    steps, ignore_merges = _signature(tokenizer)
    return f"the pre-tokenizer {' then '.join(steps)}{' with ignore_merges' if ignore_merges else ''}"


def why_combining_marks_differ(tokenizer: Tokenizer) -> str | None:
    """Return why llama.cpp may give other ids for a text with combining marks, or None if it gives the same."""
    if _applies_nfc(tokenizer):
        return "This tokenizer applies NFC normalization and llama.cpp does not"
    if tokenizer.is_byte_level and pre_tokenizer_name(tokenizer) in SPLIT_AT_MARKS:
        return "llama.cpp ends a word at a combining mark and this tokenizer does not"
    return None


def _applies_nfc(tokenizer: Tokenizer) -> bool:
    return [step["type"] for step in _steps(tokenizer.definition.get("normalizer"))] == ["NFC"]


def _unsupported_sentencepiece_step(steps: list[dict[str, Any]]) -> str | None:
    has_spaces = True
    for step in steps:
        if step["type"] == "Split" and step["pattern"] == {"String": " "} and not has_spaces:
            continue  # Gemma splits at spaces, after it has replaced them all.
        marks_spaces = step["type"] in ("Prepend", "Replace", "Metaspace") and SPACE_MARK in step.values()
        if not marks_spaces or step.get("split"):
            return f"the step {json.dumps(step, ensure_ascii=False)[:200]}"
        has_spaces &= step["type"] == "Prepend"
    return None


def _signature(tokenizer: Tokenizer) -> tuple[tuple[str, ...], bool]:
    steps = tuple(map(_describe, _steps(tokenizer.definition["pre_tokenizer"])))
    return steps, bool(tokenizer.definition["model"].get("ignore_merges"))


def _describe(step: dict[str, Any]) -> str:
    """Return a short name for a pre-tokenizer step, or its regex, or else its JSON."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "gpt-2" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(regex)}, "behavior": "Isolated", "invert": False}:
            return regex
        case {"type": "Split", "pattern": {"Regex": str(regex)}, "behavior": "Removed", "invert": True}:
            return regex  # The known regexes match every character, so this removes nothing.
    return json.dumps(step)


def _steps(pipeline: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Flatten a normalizer or pre-tokenizer, which may be a nested Sequence, into a list of steps."""
    if pipeline is None:
        return []
    if pipeline["type"] != "Sequence":
        return [pipeline]
    children = pipeline.get("normalizers") or pipeline.get("pretokenizers") or []
    return [step for child in children for step in _steps(child)]
