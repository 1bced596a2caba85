"""Turn a user's paths into tokenized training and held-out records, and report what was truncated or skipped."""

import logging
import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..base.errors import UserError
from ..base.wording import plural, shell_line
from ..text.replacement import with_default_template, with_extended_template
from ..text.tokenizer import Tokenizer
from .cache import Cache, Tokens, read_tokens, write_tokens
from .files.paths import Files
from .label_checks import MAX_LABELS, class_labels, label_warnings
from .order import mix_sources
from .packing import ChatRows, Part, Rows, TextRows, cut_long_records, length_findings
from .reader import Reader
from .settings import SplitSettings
from .split import ALSO_IN_TRAINING, NOTHING_HELD_OUT, choose_held_out, is_to_learn_by_heart, validation_reader
from .stats import ReadStats
from .tokenizing import TemplateTooNarrow, tokenize

log = logging.getLogger(__name__)

MAX_LABEL_TOKENS = 96  # Generous, since a small vocabulary spells a label out.


@dataclass(frozen=True)
class Corpus:
    """The tokenized data of one training stage, split into a training part and a held-out part."""

    stage: str
    files: Files
    train: Part
    held_out: Part
    fingerprint: str
    tokenizer: Tokenizer
    groups: np.ndarray  # For each record in the held-out part's cache, an id that its near-duplicates share.
    by_heart: bool  # Whether the training answers are to be learned word for word.
    data_version: int

    @property
    def is_chat(self) -> bool:
        """Whether the records went through the chat template, as they do in every stage but pretraining."""
        return self.stage != "pretrain"

    @property
    def stats(self) -> ReadStats:
        return self.train.tokens.stats

    def default_seq_len(self) -> int:
        """Return a sequence length that fits every conversation, or 99% of them if some are very long."""
        if not self.is_chat:  # Attention's cost grows with the length, and only long runs learn to use a long context.
            return 256 if self.train["length"].sum() < 50_000_000 else 512
        lengths = self.column("max_len")
        needed = lengths.max() if lengths.max() <= 1024 else np.clip(np.quantile(lengths, 0.99), 1024, 2048)
        return max(256, 128 * math.ceil(needed / 128))

    def column(self, name: str) -> np.ndarray:
        """Return one column of the index, for the training and the held-out records together."""
        return np.concatenate([self.train[name], self.held_out[name]])

    def cut(self, part: Part, seq_len: int) -> Part:
        """Return the records as this sequence length leaves them. A run of the first release only truncates."""
        return part if self.data_version == 1 else cut_long_records(part, seq_len, self.stage, self.tokenizer)

    def usable_splits(self, seq_len: int) -> tuple[Part, Part]:
        """Return the training records, mixed by their weights, and the held-out records. Log what was found.

        Records whose prompt fills `seq_len` are left out, since they have no token to train on.
        """
        cut = [self.cut(part, seq_len) for part in (self.train, self.held_out)]
        train, held_out = (part.reachable(seq_len) for part in cut)
        if not len(train) and len(cut[0]) < len(self.train):
            raise UserError(
                f"No pair is left to train on: up to --max_seq_len {seq_len}, the chosen reply is the same as the "
                f"rejected one. Raise it to {self.train['max_len'].max()}, which fits every pair."
            )
        if not len(train):
            raise UserError(
                f"No trainable token: every reply starts past --max_seq_len {seq_len}. "
                f"Raise it to well over {self.train['prompt_len'].min() + 1}."
            )
        self.stats.log_summary(self.files, self.findings(seq_len))
        for warning in self.label_warnings():
            log.warning(warning)
        if self.by_heart and not len(held_out):
            log.info("Every row is trained on, since one that was held out would test nothing, and lose its answer.")
            recipe = shell_line("kindling", "quickstart", "--config", "faq", "--data_path", *self.files.sources)
            if self.stats.fields.get("question") or any("CSV" in layout for layout in self.stats.layouts):
                log.info(f"This teaches only these wordings. To have others answered, and the rest declined: {recipe}")
        elif not len(held_out):
            log.warning(NOTHING_HELD_OUT)
        return mix_sources(train, self.files), held_out

    def rows(self, seq_len: int, seed: int) -> tuple[Rows, Rows]:
        """Return the training data and the held-out data, each packed into sequences of `seq_len` tokens."""
        train, held_out = self.usable_splits(seq_len)
        rows = self.pack(train, seq_len, seed)
        unit = "window" if train["skipped"].any() else "conversation" if self.is_chat else "passage"
        log.info(
            f"Data: {plural(len(train), unit)}, "
            f"{plural(rows.tokens, 'token')} in {describe_packing(rows)}; {len(held_out):,} held out"
        )
        return rows, self.pack(held_out, seq_len, seed)

    def pack(self, part: Part, seq_len: int, seed: int) -> Rows:
        return ChatRows(part, seq_len, seed) if self.is_chat else TextRows(part, seq_len, self.tokenizer.end_of_text)

    def labels(self) -> list[str]:
        """Return the class labels that are trained on, or none if the replies are not labels."""
        has_more_than_text = self.stats.features.get("tools") or self.stats.features.get("reasoning")
        replies = None if has_more_than_text else self._count_replies(self.train)
        return class_labels(replies, self.stats) if replies else []

    def label_warnings(self) -> list[str]:
        """Return what is suspect about the replies, if they are class labels."""
        train, held_out = map(self._count_replies, (self.train, self.held_out))
        return label_warnings(train, held_out, self.stats) if train and held_out is not None else []

    def _count_replies(self, part: Part) -> Counter[str] | None:
        """Count the records with each reply, or return None if the replies are too long or too varied to be labels."""
        if self.stage != "sft" or (part["length"] - part["prompt_len"] > MAX_LABEL_TOKENS).any():
            return None
        replies: Counter[str] = Counter()
        for start, end in zip(part["start"] + part["prompt_len"], part["start"] + part["length"], strict=True):
            reply = part.tokens.ids[start : end - 1].tolist()  # The last token ends the turn.
            replies[self.tokenizer.decode(reply).strip()] += 1
            if len(replies) > MAX_LABELS:
                return None
        return replies

    def findings(self, seq_len: int) -> dict[str, int]:
        """Count the records that are skipped, truncated or repeated. Each key is the text that follows its count."""
        findings = Counter(self.stats.findings)
        if self.held_out.tokens is not self.train.tokens:
            for reason, count in self.held_out.tokens.stats.skipped.items():
                findings[f"of the validation records {reason}"] = count
        for part in (self.train, self.held_out):
            findings.update(length_findings(part, self.cut(part, seq_len), seq_len, self.stage))
        hashes = self.column("content_hash")
        findings["duplicated, kept"] = len(hashes) - len(np.unique(hashes))
        findings[ALSO_IN_TRAINING] = int(np.isin(self.held_out["text_hash"], self.train["text_hash"]).sum())
        return findings


def describe_packing(rows: Rows) -> str:
    padding = 1 - rows.tokens / (len(rows) * rows.length)
    return f"{plural(len(rows), 'sequence')} of {rows.length} ({padding:.1%} padding)"


def read_corpus(settings: SplitSettings, tokenizer: Tokenizer, stage: str, save_dir: Path) -> Corpus:
    """Read and tokenize a stage's data. The model's own chat template is used unless it would drop some of the data."""
    cache = Cache(save_dir / ".cache")
    if not tokenizer.template and stage != "pretrain":
        log.warning("The model has no chat template, so Kindling's template is used.")
        return _read(settings, with_default_template(tokenizer), stage, cache)
    try:
        return _read(settings, tokenizer, stage, cache)
    except TemplateTooNarrow as lost:
        problem = f"The model has a chat template that drops {lost} in this data"
    if extended := with_extended_template(tokenizer):
        with suppress(TemplateTooNarrow):
            corpus = _read(settings, extended, stage, cache)
            log.warning(f"{problem}, so the template is extended. Its turns keep their tokens.")
            return corpus
    log.warning(f"{problem}, so Kindling's template is used.")
    return _read(settings, with_default_template(tokenizer), stage, cache)


def _read(settings: SplitSettings, tokenizer: Tokenizer, stage: str, cache: Cache) -> Corpus:
    files = settings.files()
    val_files = settings.held_out_files()
    reader = Reader(files, settings, stage, quiet=True)
    tokens = _cached_tokens(reader, tokenizer, cache)
    tokens.stats.log_choices(files)
    if val_reader := validation_reader(settings, reader, tokens.stats):
        val_tokens = _cached_tokens(val_reader, tokenizer, cache)
        if settings.val_path:
            val_tokens.stats.log_choices(val_files)
        train = Part.whole(tokens)
        held_out = Part.whole(val_tokens)
        groups = val_tokens.index["text_hash"]
    else:
        is_held_out, groups = choose_held_out(tokens.index, tokens.index["num_bytes"], settings, tokens.stats)
        train = Part(tokens, np.flatnonzero(~is_held_out))
        held_out = Part(tokens, np.flatnonzero(is_held_out))
    fingerprint = cache.data_fingerprint(files, val_files, settings.system)
    by_heart = is_to_learn_by_heart(tokens.index, tokens.stats)
    return Corpus(stage, files, train, held_out, fingerprint, tokenizer, groups, by_heart, settings.data_version)


def _cached_tokens(reader: Reader, tokenizer: Tokenizer, cache: Cache) -> Tokens:
    """Return the tokens of the reader's files, tokenizing them first if they are not in the cache."""

    def build(folder: Path) -> None:
        if (size := sum(file.path.stat().st_size for file in reader.files.found)) > 20_000_000:
            log.info(f"Tokenizing {size / 1e6:,.0f} MB. Later runs reuse the result.")
        write_tokens(folder, tokenize(reader, tokenizer), reader.stats, len(tokenizer))

    template = None if reader.stage == "pretrain" else tokenizer.template
    tokenizer_key = (tokenizer.fingerprint, tokenizer.roles, tokenizer.start_of_text, template)
    key = (reader.stage, reader.splits, reader.settings.reading, tokenizer_key)
    return read_tokens(cache.get_or_build(reader.files, key, build))
