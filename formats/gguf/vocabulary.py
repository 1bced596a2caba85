"""Write a tokenizer into a GGUF file."""

import logging
import re

from gguf import GGUFWriter, TokenType

from ...text.renderer import Renderer
from ...text.tokenizer import SPACE_MARK, STOP_TOKENS, Tokenizer
from .pre_tokenizers import pre_tokenizer_name, why_combining_marks_differ

log = logging.getLogger(__name__)

# In a model with such a name, llama.cpp drops the white space after every added token but these three.
PHI_3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
NEVER_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")
# llama.cpp finds Gemma 4's thoughts and tool calls by these, so they must show in its output.
SHOWN_TOKENS = '<|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>'.split()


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
