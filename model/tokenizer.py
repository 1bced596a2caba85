"""Text to token ids and back, for any byte-level BPE or SentencePiece tokenizer in transformers' layout."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from ..device.errors import UserError
from .storage import read_json, write_json

END_OF_TEXT, START_OF_TURN, END_OF_TURN = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
SPACE_MARK = "▁"  # How SentencePiece spells a space.

# The spellings at which llama.cpp ends a reply too, whatever the tokenizer calls its end-of-sequence token.
STOP_TOKENS = (END_OF_TURN, END_OF_TEXT, "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "</s>")


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """`encode` never makes a control token, so text cannot forge a turn. Only the renderer places those, by id."""

    definition: dict[str, Any] = field(repr=False)  # tokenizer.json
    roles: dict[str, str]  # Such as {"eos_token": "<|im_end|>"}.
    template: str | None = field(repr=False)
    sentencepiece: bytes | None = field(default=None, repr=False)  # tokenizer.model, kept for other programs.

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        if not (folder / "tokenizer.json").is_file():
            raise UserError(
                f"{folder} has no tokenizer.json. Give a folder that `kindling tokenizer` or transformers saved."
            )
        settings = read_json(folder / "tokenizer_config.json")
        names = {role: settings.get(role) for role in ("bos_token", "eos_token", "pad_token", "unk_token")}
        roles = {role: name["content"] if isinstance(name, dict) else name for role, name in names.items() if name}
        template = settings.get("chat_template")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
        if (folder / "chat_template.jinja").is_file():
            template = (folder / "chat_template.jinja").read_text(encoding="utf-8")
        pieces = folder / "tokenizer.model"
        tokenizer = cls(
            read_json(folder / "tokenizer.json"), roles, template, pieces.read_bytes() if pieces.is_file() else None
        )
        model = tokenizer.definition.get("model", {})
        if model.get("type") != "BPE" or not (model.get("byte_fallback") or tokenizer.is_byte_level):
            raise UserError(f"{folder}: only byte-level BPE and SentencePiece BPE tokenizers are supported.")
        if roles.get("eos_token") not in tokenizer.control:
            raise UserError(f"{folder}: tokenizer_config.json names no special eos_token, so a reply could never end.")
        return tokenizer

    def save(self, folder: Path) -> None:
        write_json(folder / "tokenizer.json", self.definition, indent=None)
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **self.roles}
        write_json(folder / "tokenizer_config.json", settings)
        if self.template:
            (folder / "chat_template.jinja").write_text(self.template, encoding="utf-8", newline="")
        if self.sentencepiece:
            (folder / "tokenizer.model").write_bytes(self.sentencepiece)

    def __len__(self) -> int:
        return len(self.tokens)

    def role_id(self, role: str) -> int | None:
        """The id of the bos, eos, pad or unk token."""
        return self.control.get(self.roles.get(f"{role}_token", ""))

    def encode(self, text: str, continuing: bool = False) -> list[int]:
        """With `continuing`, without the space that some SentencePiece models put before a text."""
        backend = self._continuing_backend if continuing else self._backend
        return list(backend.encode(text, add_special_tokens=False).ids)

    def encode_batch(self, texts: list[str], continuing: bool = False) -> list[list[int]]:
        backend = self._continuing_backend if continuing else self._backend
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without control tokens."""
        return b"".join(self.token_bytes[token] for token in ids).decode(errors="replace")

    @cached_property
    def tokens(self) -> list[str]:
        """Each id's spelling in the vocabulary."""
        spellings = {index: token for token, index in self.definition["model"]["vocab"].items()}
        spellings |= {token["id"]: token["content"] for token in self.definition["added_tokens"]}
        return [spellings.get(index, f"[PAD{index}]") for index in range(max(spellings) + 1)]

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The bytes that each id stands for. A token may hold part of a character; a control token holds none."""
        added = {token["id"]: token for token in self.definition["added_tokens"]}

        def spell(index: int, token: str) -> bytes:
            if index in added:
                return b"" if added[index]["special"] else token.encode()
            if self.is_byte_level:
                return b"".join(_BYTE_LEVEL.get(letter) or letter.encode() for letter in token)
            if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
                return bytes.fromhex(byte[1])
            return token.replace(SPACE_MARK, " ").encode()

        return [spell(index, token) for index, token in enumerate(self.tokens)]

    @cached_property
    def control(self) -> dict[str, int]:
        return {token["content"]: token["id"] for token in self.definition["added_tokens"] if token["special"]}

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        names = dict.fromkeys((self.roles["eos_token"], *STOP_TOKENS))
        return tuple(self.control[name] for name in names if name in self.control)

    @cached_property
    def end_of_text(self) -> int:
        """The token between documents."""
        return next(
            self.control[name]
            for name in (END_OF_TEXT, "<|end_of_text|>", self.roles["eos_token"])
            if name in self.control
        )

    @cached_property
    def start_of_text(self) -> list[int]:
        """What the tokenizer puts before a plain text: a BOS token, or nothing."""
        first = self._backend.encode("a").ids[0]
        return [first] if first == self.role_id("bos") else []

    @cached_property
    def is_byte_level(self) -> bool:
        return '"ByteLevel"' in json.dumps(self.definition.get("pre_tokenizer"))

    @cached_property
    def spaces_after_control(self) -> bool:
        """Whether text after a control token gets a leading space too, as in Llama 2."""
        pipeline = json.dumps([self.definition.get("normalizer"), self.definition.get("pre_tokenizer")])
        return any(sign in pipeline for sign in ('"Prepend"', '"prepend_scheme": "always"', '"add_prefix_space": true'))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers that give every text the same ids."""
        parts = [self.definition.get(part) for part in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        return _build(json.dumps(self.definition))

    @cached_property
    def _continuing_backend(self) -> tokenizers.Tokenizer:
        before = {part: self.definition.get(part) for part in ("normalizer", "pre_tokenizer")}
        after = {part: _without_leading_space(step) for part, step in before.items()}
        return self._backend if after == before else _build(json.dumps(self.definition | after))


def _build(definition: str) -> tokenizers.Tokenizer:
    backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(definition)
    backend.encode_special_tokens = True
    backend.no_truncation()
    backend.no_padding()
    return backend


def _without_leading_space(step: Any) -> Any:
    if isinstance(step, list):
        return [_without_leading_space(inner) for inner in step if inner.get("type") != "Prepend"]
    if not isinstance(step, dict):
        return step
    off = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: off[key] if key in off else _without_leading_space(value) for key, value in step.items()}


def _byte_level_alphabet() -> dict[str, bytes]:
    """GPT-2's spelling of bytes: the printable ones stand for themselves, the rest follow from U+0100 in order."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    others = [byte for byte in range(256) if byte not in printable]
    letters = {chr(byte): byte for byte in printable} | {chr(256 + rank): byte for rank, byte in enumerate(others)}
    return {letter: bytes([byte]) for letter, byte in letters.items()}


_BYTE_LEVEL = _byte_level_alphabet()
