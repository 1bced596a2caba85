"""A stage's data, tokenized and split. It is read before the model is loaded, because the plan depends on its size."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ..base.wording import plural
from ..dataset.corpus import Corpus, describe_packing, read_corpus
from ..dataset.labeled import likelihood_group
from ..dataset.packing import ChatRows
from ..dataset.records import STAGES
from ..dataset.settings import SplitSettings
from ..dataset.tokenizing import TokenizedRecord
from ..eval.evidence import Watched
from ..eval.exact_answers import exact_answers, split_last_reply
from ..eval.statistics import Score, proportion, wins
from ..eval.trivial import by_length
from ..formats.lineage import Lineage
from ..formats.run import DataSize, HeldOutSize
from ..model.batching.shared_prefix import PrefixGroup
from ..text.messages import Message
from ..text.tokenizer import Tokenizer
from .settings import TrainSettings

log = logging.getLogger(__name__)

MAX_WATCHED = 5
MAX_WATCHED_TOKENS = 512
# A shared prefix needs a mask, which the fastest attention kernels lack. So it must save this part of the tokens.
MIN_SHARED_FRACTION = 0.2


@dataclass(frozen=True)
class DataSource:
    """What a run reads. `source.py` decides it."""

    settings: SplitSettings  # These name files, if only the starter data's, and have the run's system prompt.
    tokenizer: Tokenizer
    context: int | None = None  # The longest row that the model can take, if it has such a limit.

    def read(self, asked: TrainSettings, record_type: str) -> tuple[Corpus, int]:
        """Return the tokenized data, and the sequence length."""
        corpus = read_corpus(self.settings, self.tokenizer, record_type, asked.output.root)
        seq_len = asked.optimization.max_seq_len or corpus.default_seq_len()
        if self.context and seq_len > self.context:
            log.info(f"The model's context is only {self.context:,} tokens, so rows are cut to it.")
            return corpus, self.context
        return corpus, seq_len


@dataclass(frozen=True)
class MemoryNeeds:
    """What an algorithm holds in memory besides the model that it trains."""

    reference: bool = False  # A copy of the starting model. Under LoRA it takes no memory.
    other_parameters: int = 0  # The size of a teacher or a reward model.
    rollout_batch_size: int = 0  # The most sequences that are sampled at once.
    rollout_length: int = 0
    num_generations: int = 0
    prefix_len: int = 0  # The tokens that each micro-batch holds once, before its rows.


class TrainingData:
    source: DataSource
    tokenizer: Tokenizer  # The model's own, with Kindling's chat template if the data needs that.
    size: DataSize
    held_out_size: HeldOutSize
    needs = MemoryNeeds()
    exact_answers: list[str] = []  # A sample of the replies, if they are labels, JSON or a few words.
    text_hashes: np.ndarray  # Those of the training records' fingerprints.
    watched: Sequence[Watched] = ()  # A report shows the replies to these held-out prompts, before and after.
    is_rewarded = False  # A reward says nothing about other prompts, so nothing else keeps the replies to those.
    bare_prompts: Sequence[list[Message]] = ()  # Training prompts without what an environment adds to them.
    opening = ""  # A first observation of an environment that needs no prompts.

    def trained_lineage(self, lineage: Lineage) -> Lineage:
        """Return the model's lineage with what this data teaches it, such as chatting and tools."""
        return replace(lineage, chats=True, labels=[], greedy=False)


class PackedData(TrainingData):
    """Text or conversations, packed into sequences of one length."""

    def __init__(self, settings: TrainSettings, source: DataSource, record_type: str) -> None:
        self.source = source
        self.corpus, seq_len = source.read(settings, record_type)
        self.tokenizer = self.corpus.tokenizer
        self.train, self.held_out = self.corpus.rows(seq_len, settings.optimization.seed)
        self.size = DataSize(len(self.train), seq_len, self.train.tokens, self.corpus.fingerprint, seq_len)
        unit = "conversation" if self.corpus.is_chat else "passage"
        self.held_out_size = HeldOutSize(self.held_out.num_records, unit, len(self.held_out))
        self.text_hashes = self.corpus.train["text_hash"]

    @property
    def held_out_groups(self) -> np.ndarray:
        """An id for each held-out conversation in the order of packing, or for each row of text."""
        rows = self.held_out
        if isinstance(rows, ChatRows):
            groups: np.ndarray = self.corpus.groups[rows.part.numbers[rows.order]]
            return groups
        return np.arange(len(rows)) + int(np.bitwise_xor.reduce(self.corpus.held_out["text_hash"])) // 2

    def trained_lineage(self, lineage: Lineage) -> Lineage:
        tools = sorted({*lineage.tools, *self.corpus.stats.tools})
        thinks = self.corpus.stats.features.get("reasoning", 0) > self.corpus.stats.read / 2
        chats = lineage.chats or self.corpus.is_chat
        return replace(
            lineage, chats=chats, tools=tools, thinks=thinks, labels=self.corpus.labels(), greedy=self.corpus.by_heart
        )


class ChatData(PackedData):
    """Conversations. If they all begin alike, as with one system prompt, each micro-batch computes that part once."""

    def __init__(self, settings: TrainSettings, source: DataSource, share_prefix: bool) -> None:
        super().__init__(settings, source, "sft")
        assert isinstance(self.train, ChatRows) and isinstance(self.held_out, ChatRows)
        seq_len = self.size.row_length
        seed = self._seed = settings.optimization.seed
        self.exact_answers = exact_answers(self.corpus.train, self.tokenizer)
        if not self.exact_answers:  # Validation generates replies only if those can be matched.
            some = (split_last_reply(each, self.tokenizer) for each in self.held_out.part.sample(MAX_WATCHED).records())
            self.watched = [Watched(*each) for each in some if 0 < len(each[0]) <= MAX_WATCHED_TOKENS]
        if not share_prefix:
            return
        self.held_out = _with_shared_prefix(self.held_out, seed)
        self.held_out_size = replace(self.held_out_size, rows=len(self.held_out))
        rows = self.train = _with_shared_prefix(self.train, seed)
        self.size = DataSize(len(rows), seq_len, rows.tokens, self.corpus.fingerprint, largest_row=rows.length)
        self.needs = MemoryNeeds(prefix_len=rows.prefix_len)
        if rows.prefix_len:
            log.info(
                f"Shared prefix: the first {rows.prefix_len} tokens of every conversation are computed once per "
                f"micro-batch, which leaves {plural(rows.tokens, 'token')} in {describe_packing(rows)}"
            )

    def trained_lineage(self, lineage: Lineage) -> Lineage:
        trained = super().trained_lineage(lineage)
        return replace(trained, greedy=trained.greedy or bool(self.exact_answers))

    @property
    def has_rows_by_heart(self) -> bool:
        """Whether the user's own answers are to be learned word for word, with generated rewordings or without."""
        return self.corpus.by_heart or bool(self.corpus.stats.features.get("declines"))

    def limit_validation(self, count: int) -> None:
        """Validate on a random sample of the held-out conversations. The others are not trained on either."""
        rows = self.held_out
        assert isinstance(rows, ChatRows)
        if count >= rows.num_records:
            return
        self.held_out = ChatRows(rows.part.sample(count), rows.prefix_len + rows.length, self._seed, rows.prefix_len)
        self.held_out_size = replace(self.held_out_size, count=count, rows=len(self.held_out))
        log.info(f"Validation uses {count:,} of the {rows.num_records:,} held-out conversations (--val_samples).")


def _with_shared_prefix(rows: ChatRows, seed: int) -> ChatRows:
    """Pack the conversations again without their common prefix, if that saves enough."""
    prefix_len = rows.part.common_prefix_len()
    if prefix_len * rows.num_records <= MIN_SHARED_FRACTION * rows.tokens:
        return rows
    return ChatRows(rows.part, rows.length, seed, prefix_len)


class RecordData(TrainingData):
    """Preference pairs or step-labeled solutions. Each row is one record."""

    def __init__(self, settings: TrainSettings, source: DataSource, record_type: str) -> None:
        self.source = source
        corpus, self.seq_len = source.read(settings, record_type)
        self.tokenizer = corpus.tokenizer
        self.train, held_out = corpus.usable_splits(self.seq_len)
        self.held_out = held_out.records()
        self.held_out_groups = corpus.groups[held_out.numbers]
        self.text_hashes = self.train["text_hash"]
        self.held_out_size = HeldOutSize(len(held_out), "pair" if record_type == "dpo" else "solution", len(held_out))
        sequences_per_record = 2 if record_type == "dpo" else 1
        lengths = self.train["length"].clip(max=self.seq_len * sequences_per_record)
        self.size = DataSize(len(lengths), self.seq_len, int(lengths.sum()), corpus.fingerprint, int(lengths.max()))
        log.info(
            f"Data: {len(self.train):,} {STAGES[record_type]}, {self.size.tokens:,} tokens; {len(held_out):,} held out"
        )

    @property
    def sample_record(self) -> TokenizedRecord:
        """The record that is shown at each validation."""
        return (self.held_out or self.train.records([0]))[0]

    def ranking_score(self, margins: Tensor) -> Score:
        """Return how often the chosen reply of a held-out pair is ahead, given by how much it is."""
        return proportion("accuracy", wins(margins)).beside(self.held_out_groups, by_length(self.held_out))

    def likelihood_groups(self, pairs: Sequence[TokenizedRecord]) -> list[PrefixGroup]:
        """Return each preference pair as model input: the prompt, then the chosen reply and the rejected one."""
        return [likelihood_group(pair, self.seq_len) for pair in pairs]
