"""The reference model: the model as it was when the run began."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from ..base.errors import UserError
from ..dataset.order import shuffled
from ..formats.adapter import fingerprint
from ..formats.lookup import open_model
from ..formats.run import read_training_run
from ..model.batching.shared_prefix import collate_groups
from ..model.forward import completion_log_probs, forward_in_batches
from ..model.language_model import LanguageModel
from ..model.loading import load_saved
from ..model.lora import swapped_adapter
from .algorithm import ReferenceLost, Step
from .data import RecordData
from .run.folder import RunFolder
from .settings import TrainSettings

log = logging.getLogger(__name__)

CHUNK_SIZE = 8  # The reference always reads the same pairs together, so that a resumed run rounds as the first did.
MAX_CHUNKS_AHEAD = 256


class Reference:
    """It takes memory only while it is in use, unless `keep_loaded` says that every step needs it."""

    def __init__(self, settings: TrainSettings, keep_loaded: bool = False) -> None:
        if settings.model.is_new:
            raise UserError("This stage stays close to the model that it starts from. Name one with --from_weight.")
        self.saved = open_model(settings.model.from_weight, settings.output.root, settings.model.tokenizer)
        self.fingerprint = fingerprint(self.saved.merged().weights)
        self._keep_loaded = keep_loaded
        self._loaded: LanguageModel | None = None

    @contextmanager
    def loaded_beside(self, policy: LanguageModel) -> Iterator[LanguageModel]:
        """Yield the reference model. Under LoRA it is the policy itself, with its starting adapter put back."""
        if not policy.lora:
            reference = self._loaded or self._load(policy)
            if self._keep_loaded:
                self._loaded = reference
            yield reference
            return
        was_training = policy.backbone.training
        policy.backbone.eval()
        try:
            with swapped_adapter(policy.lora[0], self.saved.adapter):
                yield policy
        finally:
            policy.backbone.train(was_training)

    def _load(self, policy: LanguageModel) -> LanguageModel:
        try:
            merged = self.saved.merged()
            is_unchanged = fingerprint(merged.weights) == self.fingerprint
        except (UserError, SafetensorError):
            is_unchanged = False
        if not is_unchanged:
            raise ReferenceLost(
                f"{self.saved.path} has changed since this run started from it. Put it back, and resume."
            )
        return load_saved(merged, policy.runtime, torch.float32)


class StartingModel(NamedTuple):
    reference: Reference | None  # None if it is gone, and the run can do without it.
    fingerprint: str
    context: int


def find_starting_model(settings: TrainSettings, is_needed: bool) -> StartingModel:
    """Open the model that an RL run started from. A run that only logs its KL to it can be resumed without it."""
    checkpoint = RunFolder(settings.output).checkpoint if settings.monitor.from_resume else None
    if is_needed or checkpoint is None:
        reference = Reference(settings, keep_loaded=is_needed)
        return StartingModel(reference, reference.fingerprint, reference.saved.config.max_position_embeddings)
    stored = read_training_run(checkpoint).data.fingerprint.rpartition(" from ")[2]
    with suppress(UserError):
        reference = Reference(settings)
        if reference.fingerprint == stored:
            return StartingModel(reference, stored, reference.saved.config.max_position_embeddings)
    log.warning(f"{settings.model.from_weight} has changed or gone, so the KL to it is no longer logged.")
    context = open_model(str(checkpoint.resolve()), settings.output.root).config.max_position_embeddings
    return StartingModel(None, stored, context)


class PairReference:
    """The reference model's log-probabilities of preference pairs, as [pairs, 2] on the CPU.

    Each is computed once, a little before it is needed, so the reference model never stays in memory.
    """

    def __init__(self, reference: Reference, data: RecordData, policy: LanguageModel, seed: int) -> None:
        self._reference = reference
        self._data = data
        self._policy = policy
        num_pairs = data.size.rows
        self._first_epoch = torch.tensor(shuffled(num_pairs, seed, 0, num_pairs))
        self._chunk_of_pair = self._first_epoch.argsort() // CHUNK_SIZE
        self._cache = torch.full((num_pairs, 2), torch.nan)

    def step_log_probs(self, step: Step) -> Tensor:
        if step.number == 0 and step.indices:
            return self._in_micro_batches(step)
        missing = self._cache[step.indices, 0].isnan()
        if chunks := self._chunk_of_pair[step.indices][missing].unique().tolist():
            self._compute_chunks(chunks)
        return self._cache[step.indices]

    @cached_property
    def held_out_log_probs(self) -> Tensor:
        groups = self._data.likelihood_groups(self._data.held_out)
        with self._reference.loaded_beside(self._policy) as reference:
            return forward_in_batches(reference, groups, completion_log_probs).view(-1, 2)

    def _in_micro_batches(self, step: Step) -> Tensor:
        """Use the policy's own batches. The two then round alike, so the first margins are 0 in half precision too."""
        runtime = self._policy.runtime
        groups = self._data.likelihood_groups(self._data.train.records(step.indices))
        results = []
        with self._reference.loaded_beside(self._policy) as reference, torch.no_grad(), runtime.autocast():
            for start in range(0, len(groups), step.micro_batch_size):
                batch = collate_groups(groups[start : start + step.micro_batch_size], runtime)
                results.append(completion_log_probs(reference, batch))
        return torch.cat(results).view(-1, 2).cpu()

    def _compute_chunks(self, needed: list[int]) -> None:
        """Fill the cache. A reference that is read from disk goes further ahead each time, to be read rarely."""
        last = needed[-1]
        ahead = 0 if self._policy.lora else min(last, MAX_CHUNKS_AHEAD)
        with self._reference.loaded_beside(self._policy) as reference:
            for chunk in (*needed, *range(last + 1, last + 1 + ahead)):
                indices = self._first_epoch[chunk * CHUNK_SIZE : (chunk + 1) * CHUNK_SIZE]
                if self._cache[indices].isnan().any():
                    groups = self._data.likelihood_groups(self._data.train.records(indices.tolist()))
                    self._cache[indices] = forward_in_batches(reference, groups, completion_log_probs).view(-1, 2)
