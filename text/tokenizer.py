"""Convert text to token ids and back, with any tokenizer in transformers' format."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from ..base.files import write_json
from .reply_format import VISIBLE_MARKS
from .tokenizer_files import read_tokenizer_files, tokens_by_id

END_OF_TEXT = "<|endoftext|>"
START_OF_TURN = "<|im_start|>"
END_OF_TURN = "<|im_end|>"
SPACE_MARK = "▁"  # SentencePiece writes a space as this character.

# Generation stops at these, as it does in llama.cpp, whichever token the tokenizer names as its EOS.
STOP_TOKENS = (
    *(END_OF_TURN, END_OF_TEXT, "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "</s>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
)


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """A tokenizer with its special tokens and its chat template.

    Control tokens are the special tokens, such as <|im_end|>. `encode` never produces one, so user text cannot forge
    the start or end of a turn. Only the `Renderer` inserts them, by id.
    """

    definition: dict[str, Any] = field(repr=False)  # The contents of tokenizer.json.
    roles: dict[str, str]  # transformers' special tokens map, such as {"eos_token": "<|im_end|>"}.
    template: str | None = field(repr=False)
    sentencepiece: bytes | None = field(default=None, repr=False)  # tokenizer.model, kept for other programs.
    stop_tokens: tuple[str, ...] = ()  # Those that generation_config.json gives as eos_token_id.

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        return cls(*read_tokenizer_files(folder))

    def save(self, folder: Path) -> None:
        write_json(folder / "tokenizer.json", self.definition, indent=None)
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **self.roles}
        write_json(folder / "tokenizer_config.json", config)
        if self.template:
            (folder / "chat_template.jinja").write_text(self.template, encoding="utf-8", newline="")
        if self.sentencepiece:
            (folder / "tokenizer.model").write_bytes(self.sentencepiece)
        if not set(self.stop_tokens) <= {self.roles["eos_token"], *STOP_TOKENS}:
            write_json(folder / "generation_config.json", {"eos_token_id": self.stop_ids})

    def __len__(self) -> int:
        return len(self.tokens)

    def role_id(self, role: str) -> int | None:
        """Return the id of the "bos", "eos", "pad" or "unk" token, or None if the tokenizer has no such token."""
        return self.control.get(self.roles.get(f"{role}_token", ""))

    def encode(self, text: str, continuing: bool = False) -> list[int]:
        """Return the token ids of `text`.

        Pass `continuing` if the text follows other text. That leaves out the leading space that some SentencePiece
        tokenizers add.
        """
        backend = self._continuing_backend if continuing else self._backend
        return list(backend.encode(text, add_special_tokens=False).ids)

    def encode_batch(self, texts: list[str], continuing: bool = False) -> list[list[int]]:
        backend = self._continuing_backend if continuing else self._backend
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text, without control tokens."""
        return b"".join(self.token_bytes[token] for token in ids).decode(errors="replace")

    @cached_property
    def tokens(self) -> list[str]:
        """The token strings, indexed by id. An unused id gets a placeholder."""
        by_id = tokens_by_id(self.definition)
        return [by_id.get(index, f"[PAD{index}]") for index in range(max(by_id) + 1)]

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The bytes that each id stands for. A token may hold part of a character; a control token holds none."""
        added = {token["id"]: token for token in self.definition["added_tokens"]}
        model = self.definition["model"]

        def to_bytes(index: int, token: str) -> bytes:
            if index in added and added[index]["special"]:
                return b""
            if suffix := model.get("end_of_word_suffix"):
                token = token.replace(suffix, " ")
            elif self.splits_words:
                prefix = model.get("continuing_subword_prefix")
                token = token.removeprefix(prefix) if prefix and token.startswith(prefix) else f" {token}"
            if index in added and self.is_byte_level:
                return token.encode()
            if self.is_byte_level:
                return token.translate(_UNICODE_TO_BYTE).encode(errors="surrogateescape")
            if byte_token := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
                return bytes.fromhex(byte_token[1])
            return token.replace(SPACE_MARK, " ").encode()

        return [to_bytes(index, token) for index, token in enumerate(self.tokens)]

    @cached_property
    def output_bytes(self) -> list[bytes]:
        """`token_bytes`, in which the control tokens that mark tool calls and reasoning are spelled out."""
        shown = list(self.token_bytes)
        for mark in VISIBLE_MARKS & self.control.keys():
            if self.control[mark] not in self.stop_ids:
                shown[self.control[mark]] = mark.encode()
        return shown

    @cached_property
    def control(self) -> dict[str, int]:
        """The id of each control token."""
        return {token["content"]: token["id"] for token in self.definition["added_tokens"] if token["special"]}

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The ids that end a reply, with the EOS token first."""
        known = [name for name in STOP_TOKENS if name in self.control]
        if "<|return|>" in known:  # In gpt-oss, <|end|> only separates the reasoning from the answer.
            known = [name for name in known if name != "<|end|>"]
        names = dict.fromkeys((self.roles["eos_token"], *known, *self.stop_tokens))
        return tuple(self.control[name] if name in self.control else self.tokens.index(name) for name in names)

    @cached_property
    def end_of_text(self) -> int:
        """The id of the token that separates documents."""
        candidates = (self.roles.get("document_end_token", END_OF_TEXT), "<|end_of_text|>", self.roles["eos_token"])
        return next(self.control[name] for name in candidates if name in self.control)

    @cached_property
    def start_of_text(self) -> list[int]:
        """The ids that the tokenizer puts before plain text: a BOS token, or none."""
        if (named := self.role_id("document_start")) is not None:
            return [named]
        first = self._backend.encode("a").ids[0]
        return [first] if first == self.role_id("bos") else []

    @cached_property
    def is_byte_level(self) -> bool:
        return '"ByteLevel"' in json.dumps(self.definition.get("pre_tokenizer"))

    @cached_property
    def splits_words(self) -> bool:
        """Whether it keeps only where words begin, as WordPiece does. Each word is then decoded with one space."""
        model = self.definition["model"]
        marks_words = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        return model.get("type") == "WordLevel" or bool(marks_words)

    @cached_property
    def spaces_after_control(self) -> bool:
        """Whether text after a control token gets a leading space too, as in Llama 2."""
        space_options = ('"Prepend"', '"prepend_scheme": "always"', '"add_prefix_space": true')
        pipeline = json.dumps([self.definition.get("normalizer"), self.definition.get("pre_tokenizer")])
        return any(option in pipeline for option in space_options)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that decides which ids a text gets."""
        parts = [self.definition.get(part) for part in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        return _build_backend(json.dumps(self.definition))

    @cached_property
    def _continuing_backend(self) -> tokenizers.Tokenizer:
        original = {part: self.definition.get(part) for part in ("normalizer", "pre_tokenizer")}
        changed = {part: _without_leading_space(step) for part, step in original.items()}
        return self._backend if changed == original else _build_backend(json.dumps(self.definition | changed))


def _build_backend(definition: str) -> tokenizers.Tokenizer:
    backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(definition)
    backend.encode_special_tokens = True  # This makes it split a control token like ordinary text.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _without_leading_space(step: Any) -> Any:
    """Return a part of tokenizer.json with every option that adds a leading space turned off."""
    if isinstance(step, list):
        return [_without_leading_space(inner) for inner in step if inner.get("type") != "Prepend"]
    if not isinstance(step, dict):
        return step
    disabled = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: disabled[key] if key in disabled else _without_leading_space(value) for key, value in step.items()}


def _unicode_to_byte() -> dict[int, str]:
    """Return the inverse of GPT-2's bytes_to_unicode: printable bytes stand for themselves, the rest from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    unprintable = [byte for byte in range(256) if byte not in printable]
    table = {byte: byte for byte in printable} | dict(enumerate(unprintable, 256))
    return {char: bytes([byte]).decode(errors="surrogateescape") for char, byte in table.items()}


_UNICODE_TO_BYTE = _unicode_to_byte()
