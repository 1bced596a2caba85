"""Train a tokenizer that llama.cpp can reproduce: it does no Unicode normalization and uses a known pre-tokenizer."""

import io
import json
from collections.abc import Iterable
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from ..base.errors import UserError
from .template import CHATML
from .tokenizer import END_OF_TEXT, END_OF_TURN, SPACE_MARK, START_OF_TURN, Tokenizer

CONTROL_TOKENS = [END_OF_TEXT, START_OF_TURN, END_OF_TURN]
# Each tag is one token. They are not control tokens, because llama.cpp hides those from its output.
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
MIN_VOCAB_SIZE = 256 + len(CONTROL_TOKENS) + len(TAGS)

# llama.cpp calls this pre-tokenizer "qwen2". Each digit is a token of its own, which lets a small model copy numbers.
PRE_TOKENIZER_REGEX = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Train byte-level BPE (Sennrich et al. 2016; Radford et al. 2019), which keeps merging the most frequent pair."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(PRE_TOKENIZER_REGEX), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=CONTROL_TOKENS + TAGS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=32,
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(_definition(backend), {"eos_token": END_OF_TURN, "pad_token": END_OF_TEXT}, CHATML)


def byte_tokenizer() -> Tokenizer:
    """Return a tokenizer with no merges, for a model that is only checked or timed."""
    return train_bpe(["a"], MIN_VOCAB_SIZE)


def train_sentencepiece(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Train SentencePiece (Kudo and Richardson 2018) in its BPE mode. llama.cpp cannot reproduce its unigram mode."""
    import sentencepiece

    model_file = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(list(texts)),
            model_writer=model_file,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            split_digits=True,
            allow_whitespace_only_pieces=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            max_sentence_length=1 << 16,
            control_symbols=CONTROL_TOKENS,
            user_defined_symbols=TAGS,
            bos_id=-1,
            eos_id=-1,
            minloglevel=2,
        )
    except RuntimeError as error:
        if "Vocabulary size is smaller" not in str(error):
            raise
        raise UserError(
            f"This text has more distinct characters than --vocab_size {vocab_size} has room for. Raise it."
        ) from error
    processor = sentencepiece.SentencePieceProcessor(model_proto=model_file.getvalue())
    vocabulary = {processor.id_to_piece(index): index for index in range(len(processor))}
    learned = [
        piece
        for piece, index in vocabulary.items()
        if not (processor.is_byte(index) or processor.is_control(index) or processor.is_unknown(index) or piece in TAGS)
    ]
    merges = sentencepiece_merges(learned)
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", SPACE_MARK)
    backend.decoder = decoders.Sequence([decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(["<unk>", *CONTROL_TOKENS, *TAGS])
    roles = {"eos_token": END_OF_TURN, "pad_token": END_OF_TEXT, "unk_token": "<unk>"}
    return Tokenizer(_definition(backend), roles, CHATML, model_file.getvalue())


def sentencepiece_merges(pieces: list[str]) -> list[tuple[str, str]]:
    """Return BPE merges that act like SentencePiece, which joins any two neighbors that form a piece, best first."""
    known = set(pieces)
    splits = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(len(piece) - 1, 0, -1))
    return [(left, right) for left, right in splits if left in known and right in known]


def _definition(backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """Return the contents of tokenizer.json, with the tags marked as not special."""
    definition: dict[str, Any] = json.loads(backend.to_str())
    for token in definition["added_tokens"]:
        token["special"] = token["content"] not in TAGS
    return definition
