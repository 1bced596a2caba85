"""What every task needs: its settings, the model that it evaluates, and the records to evaluate it on."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from ..base.errors import UserError
from ..base.settings import Settings, setting
from ..chat.documents import Documents
from ..dataset.corpus import Corpus, read_corpus
from ..dataset.fingerprints import fingerprint
from ..dataset.packing import Part
from ..dataset.reader import Reader
from ..dataset.records import Conversation
from ..dataset.settings import EVALUATION, DataSettings, SplitSettings
from ..device.settings import DeviceSettings
from ..formats.config import Task
from ..formats.lineage import Lineage
from ..formats.lookup import open_model
from ..formats.saved_model import SavedModel
from ..model.inference.sampling import Sampling
from ..model.language_model import LanguageModel
from ..model.loading import load_saved
from ..text.messages import excerpt
from .client import Client, LocalClient, RemoteClient
from .episodes.settings import EpisodeSettings
from .match import match_problem
from .trained_on import read_trained_on, training_data
from .trivial import MAX_TRAINING_ROWS, Row, problem_row

log = logging.getLogger(__name__)

R = TypeVar("R")
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Settings):
    TITLE = "Tasks"

    limit: int | None = setting(
        None, "evaluate only N records: a random sample for match and qa, else the first", least=1
    )
    held_out: bool = setting(False, "evaluate only the part of the data that the model's run held out")
    max_seq_len: int | None = setting(
        None, "the sequence length in tokens; by default the one that training would choose", least=2
    )
    tools: bool | None = setting(None, "offer the calculator; on by default if the model was trained with it")
    samples: int = setting(1, "math: the number of replies to sample for each problem, for pass@k", least=1, most=1024)
    prm: str | None = setting(None, "math: a process reward model, to pick the best of the samples")
    reference: str | None = setting(None, "preference: DPO's reference model, to rank by the implicit reward")
    judge: str | None = setting(None, "judge: a reward model, a chat model or http://HOST/v1#NAME, to compare replies")
    api_key: str | None = setting(None, "the API key for a model or a judge at a URL")
    episodes: EpisodeSettings = EpisodeSettings()
    data: DataSettings = DataSettings()
    sampling: Sampling = Sampling(seed=0)
    hardware: DeviceSettings = DeviceSettings()


class _TestSplit(SplitSettings):
    """Of data that comes in splits, this reads the test split, where `SplitSettings` reads the training one."""

    DEFAULT_SPLITS = EVALUATION


@dataclass
class Evaluation:
    """The evaluation of one model. A task reads its data and loads its models through this."""

    settings: TaskSettings
    name: str
    saved: SavedModel | None  # It is None for a model at a URL, and for a table.
    save_dir: Path  # Where the names of other models are looked up.
    cache_dir: Path
    documents: Documents | None = None  # They are searched for each question.
    search: Client | None = None  # It answers if `name` is a table, and not a model.
    decline: str | None = None  # The expected reply to a question that is not covered.
    has_data: bool = True  # Otherwise its data is the starter's.

    @property
    def sampling(self) -> Sampling:
        """How replies are sampled. A single sample is decoded greedily, unless a sampling flag is given."""
        sampling = self.settings.sampling
        greedy = self.settings.samples == 1 and not sampling.given().keys() & {"temperature", "top_p", "top_k"}
        return replace(sampling, temperature=0) if greedy else sampling

    def load(self, task: Task = "text") -> LanguageModel:
        assert self.saved
        return load_saved(self.saved.require(task), self.settings.hardware.runtime())

    def load_other(self, name: str, task: Task = "text") -> LanguageModel:
        """Load a PRM or a reference model, which gets none of the evaluated model's options."""
        return load_saved(open_model(name, self.save_dir).require(task), self.settings.hardware.runtime())

    def load_chat_model(self) -> LanguageModel:
        model = self.load()
        if not model.lineage.chats:
            raise UserError(
                f"{self.name} has not been fine-tuned to chat, which this task needs. Run `kindling sft` on it first."
            )
        return model

    def client(self) -> Client:
        if self.search:
            return self.search
        return LocalClient(self.load_chat_model()) if self.saved else RemoteClient(self.name, self.settings.api_key)

    def data(self, stage: str) -> DataSettings:
        """Return the data to read. Its conversations get the system prompt of --system, or else the model's own."""
        data = self.settings.data
        if stage in ("pretrain", "choice"):
            return data
        system = (self.saved.lineage if self.saved else Lineage()).choose_system(data.system)
        if system and data.system is None:
            log.info(f"Using the model's system prompt: {excerpt(system)}")
        return data.updated(system=system)

    def read(
        self, stage: str, kind: type[R], to_item: Callable[[R], T | None], required: str, whole: bool = False
    ) -> list[T]:
        """Read up to --limit items, or the `whole` data. Where `to_item` gives None, the record has no `required`."""
        data = self.data(stage)
        reader = Reader(data.files(), data, stage)

        def usable_items() -> Iterator[T]:
            for record, location, _ in reader:
                assert isinstance(record, kind)
                if (item := to_item(record)) is None:
                    reader.stats.skip(f"skipped for having no {required}", location)
                else:
                    yield item

        items = list(islice(usable_items(), None if whole else self.settings.limit))
        reader.stats.log_summary(reader.files, reader.stats.findings)
        return items

    def tokenize(self, model: LanguageModel, stage: str) -> tuple[Corpus, Part, int]:
        """Tokenize the data as `stage` would. Return the corpus, the records to evaluate and the sequence length."""
        settings = self.settings
        split = (
            self.recorded_split(stage) if settings.held_out else self.data(stage).convert(_TestSplit, val_fraction=0)
        )
        corpus = read_corpus(split, model.tokenizer, stage, self.cache_dir)
        length = settings.max_seq_len or min(corpus.default_seq_len(), model.context)
        if length > model.context:
            raise UserError(f"--max_seq_len is {length}, but the model's context is {model.context}. Lower it.")
        part = corpus.held_out if settings.held_out else corpus.train
        part = corpus.cut(part, length).reachable(length).select(slice(settings.limit))
        if findings := [f"{count:,} {what}" for what, count in corpus.findings(length).items() if count]:
            log.warning(f"In the data: {'; '.join(findings)}.")
        if not len(part):
            raise UserError("No record is left to evaluate. Give more data, or a larger --max_seq_len.")
        return corpus, part, length

    def recorded_split(self, stage: str) -> SplitSettings:
        """Return the data with the split that the model's run used, which may have been a file of its own."""
        split, run = self.data(stage).convert(SplitSettings), training_data(self.saved.path) if self.saved else None
        if run is None:
            return split
        if run.val_path:
            log.info(f"The run of {self.name} held out {', '.join(run.val_path)}, so that is what is evaluated.")
        return split.updated(val_path=run.val_path, val_fraction=run.val_fraction, data_version=run.data_version)

    @cached_property
    def trained_on(self) -> np.ndarray | None:
        """The hashes of the prompts that the model was trained on, or None if it does not remember them."""
        return read_trained_on(self.saved.path) if self.saved else None

    def is_new(self, hashes: list[int]) -> np.ndarray:
        return ~np.isin(hashes, [] if self.trained_on is None else self.trained_on)

    def training_rows(self, test_hashes: list[int]) -> list[Row]:
        """Read the rows that the model was trained on, for the trivial methods. Return none if they cannot be had."""
        data = training_data(self.saved.path) if self.saved else None
        if data is None:
            return []
        try:
            reader = islice(Reader(data.files(), data, "sft", quiet=True), 5 * MAX_TRAINING_ROWS)
            chats = [record for record, *_ in reader if isinstance(record, Conversation)]
        except UserError as error:
            cause = f"{self.name}'s data cannot be read as answers: {error}"
            log.info(f"The nearest training row is not scored, because {cause}")
            return []
        problems = list(filter(None, map(match_problem, chats[:: 1 + len(chats) // MAX_TRAINING_ROWS])))
        hashes = [fingerprint(problem).text_hash for problem in problems]
        is_left_out = np.isin(hashes, test_hashes) if self.trained_on is None else self.is_new(hashes)
        return list(map(problem_row, compress(problems, ~is_left_out)))
