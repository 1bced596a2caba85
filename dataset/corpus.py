"""From a user's paths to packed training and held-out rows, with an account of all that was cut or skipped."""

import hashlib
import logging
import math
import os
import random
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..device.errors import UserError
from ..model.renderer import Renderer
from ..model.settings import Settings, setting
from ..model.template import CHATML, ChatTemplate
from ..model.tokenizer import Tokenizer
from ..model.vocabulary import CONTROL_TOKENS, TAGS
from .cache import Tokens, cached_tokens
from .encoding import Encoded, encode_conversations, encode_passages
from .files import Files, find_files
from .packing import ChatRows, Rows, TextRows
from .reader import read_records
from .records import Passage
from .split import held_out

log = logging.getLogger(__name__)

CACHE_VERSION = 1  # Raise it whenever the same files would give other tokens.
SAMPLE_CHARACTERS = 20_000_000  # A tokenizer learns no more from more text than this.


@dataclass(frozen=True, kw_only=True)
class DataSettings(Settings):
    data_path: tuple[str, ...] = setting((), "files or folders to learn from; the starter data by default")
    encoding: str | None = setting(None, "the encoding of files that are not UTF-8 and have no mark, such as cp1252")
    num_workers: int = setting(0, "threads that tokenise the data; 0 uses every core", least=0)

    def files(self) -> Files:
        if self.num_workers:
            os.environ["RAYON_NUM_THREADS"] = str(self.num_workers)  # The only way to tell the tokenizers library.
        return find_files(self.data_path)


@dataclass(frozen=True, kw_only=True)
class SplitSettings(DataSettings):
    val_path: tuple[str, ...] = setting((), "held-out files or folders; by default a part of the data is held out")
    val_fraction: float | None = setting(None, "the share to hold out; by default 5%, up to 200 kB", least=0, most=0.5)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.val_path and self.val_fraction is not None:
            raise UserError("--val_path and --val_fraction both choose the held-out data. Give one of them.")


@dataclass(frozen=True)
class Part:
    tokens: Tokens
    records: NDArray[np.void]  # The entries of the index that belong to this side.


@dataclass(frozen=True)
class Corpus:
    train: Part
    held_out: Part
    fingerprint: str
    tokenizer: Tokenizer
    chats: bool

    @property
    def notes(self) -> Counter[str]:
        return self.train.tokens.notes

    def fitting_length(self) -> int:
        """A row that holds every conversation, or where a few are very long, nearly every one."""
        lengths = np.concatenate([self.train.records["length"], self.held_out.records["length"]])
        needed = lengths.max() if lengths.max() <= 1024 else np.clip(np.quantile(lengths, 0.99), 1024, 2048)
        return max(256, 128 * math.ceil(needed / 128))

    def rows(self, length: int, seed: int) -> tuple[Rows, Rows]:
        """The training rows and the held-out ones."""
        train, held = (self._pack(part, length, seed) for part in (self.train, self.held_out))
        if not len(train):
            shortest = self.train.records["lead"].min() + 1
            raise UserError(
                f"No trainable token: every reply starts past --max_seq_len {length}. Raise it to well over {shortest}."
            )
        log.info(
            f"Data: {len(self.train.records):,} {'conversations' if self.chats else 'passages'}, "
            f"{train.tokens:,} tokens in {len(train):,} rows of {length} "
            f"({train.tokens / (len(train) * length):.1%} real); "
            f"{len(self.held_out.records):,} held out"
        )
        if findings := [f"{count:,} {what}" for what, count in self.findings(length).items() if count]:
            log.warning(f"In the data: {'; '.join(findings)}.")
        if not len(held):
            log.warning("Nothing is held out, so this run cannot measure itself. Give more data, or a --val_path.")
        return train, held

    def findings(self, length: int) -> dict[str, int]:
        both = np.concatenate([self.train.records, self.held_out.records])
        unreachable = both["lead"] >= length
        contents = self.train.records["content"]
        return {
            "skipped for having no reply": self.notes["no reply"],
            f"skipped because the prompt fills --max_seq_len {length}": int(unreachable.sum()),
            f"cut at --max_seq_len {length}": int(((both["length"] > length) & ~unreachable).sum())
            if self.chats
            else 0,
            "duplicates, kept": len(contents) - len(np.unique(contents)),
            "held out but also in the training data, kept": int(
                np.isin(self.held_out.records["prompt"], self.train.records["prompt"]).sum()
            ),
        }

    def _pack(self, part: Part, length: int, seed: int) -> Rows:
        if self.chats:
            return ChatRows(part.tokens, part.records[part.records["lead"] < length], length, seed)
        return TextRows(part.tokens, part.records, length, self.tokenizer.end_of_text)


def read_corpus(settings: SplitSettings, tokenizer: Tokenizer, chats: bool, save_dir: Path) -> Corpus:
    files, cache = settings.files(), save_dir / ".cache"
    tokens, fingerprint = _tokenise(files, tokenizer, chats, settings.encoding, cache)
    if settings.val_path:
        other, other_fingerprint = _tokenise(find_files(settings.val_path), tokenizer, chats, settings.encoding, cache)
        parts, fingerprint = (
            (Part(tokens, tokens.index), Part(other, other.index)),
            f"{fingerprint}+{other_fingerprint}",
        )
    else:
        held = held_out(tokens.index["prompt"], tokens.index["size"], settings.val_fraction)
        parts = (Part(tokens, tokens.index[~held]), Part(tokens, tokens.index[held]))
    return Corpus(*parts, fingerprint, tokenizer, chats)


def text_sample(settings: DataSettings) -> list[str]:
    """Text to learn a tokenizer from: all of it, or an even sample of a large input."""
    files, rng = settings.files(), random.Random(0)
    share = SAMPLE_CHARACTERS / max(1, sum(path.stat().st_size for path in files.paths))
    template, markers = ChatTemplate(CHATML, {}), re.compile("|".join(map(re.escape, CONTROL_TOKENS + TAGS)))
    texts: list[str] = []
    for _, record in read_records(files, False, settings.encoding):
        if texts and rng.random() > share:
            continue
        if isinstance(record, Passage):
            texts.append(record.text)
        else:
            texts += markers.split(template.render(messages=record.messages, tools=record.tools))
    return texts


def _tokenise(files: Files, tokenizer: Tokenizer, chats: bool, encoding: str | None, cache: Path) -> tuple[Tokens, str]:
    if files.unread:
        log.warning(
            f"Not read, being of another kind: {', '.join(map(str, files.unread[:5]))} ({len(files.unread)} in all)."
        )

    def encode(notes: Counter[str]) -> Iterable[Encoded]:
        records = read_records(files, chats, encoding)
        return (
            encode_conversations(records, Renderer(tokenizer), notes) if chats else encode_passages(records, tokenizer)
        )

    fingerprint = files.fingerprint()
    suffixes = [path.suffix for path in files.paths]
    recipe = (
        CACHE_VERSION,
        fingerprint,
        suffixes,
        encoding,
        tokenizer.fingerprint,
        tokenizer.roles,
        tokenizer.start_of_text,
        chats and tokenizer.template,
    )
    tokens = cached_tokens(cache / hashlib.sha256(repr(recipe).encode()).hexdigest()[:24], len(tokenizer), encode)
    if not len(tokens.index):
        raise UserError(
            f"{files.paths[0]}: no trainable token, since no conversation has an assistant's reply. Add replies."
        )
    return tokens, fingerprint
