"""The model as it was when the run began. Unless it is needed at every step, it is lent for a moment and not kept."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..device.errors import UserError
from ..model.adapter_folder import fingerprint
from ..model.folder import LanguageModel
from ..model.lookup import open_model
from .settings import TrainSettings


class Reference:
    def __init__(self, settings: TrainSettings, kept: bool = False) -> None:
        if settings.from_weight.lower() == "none":
            raise UserError("This stage stays close to the model that it starts from. Name one with --from_weight.")
        self._saved = open_model(settings.from_weight, settings.root, settings.tokenizer)
        self.fingerprint, self.kept = fingerprint(self._saved.merged().weights), kept
        self.context = self._saved.config.max_position_embeddings
        self._loaded: LanguageModel | None = None

    @contextmanager
    def beside(self, policy: LanguageModel) -> Iterator[LanguageModel]:
        """Under LoRA it is the policy with its first adapter put back. Otherwise it is read from disk."""
        if not policy.lora:
            reference = self._loaded or self._load(policy)
            self._loaded = reference if self.kept else None
            yield reference
            return
        first, was_training = self._saved.adapter, policy.transformer.training
        trained = {matrix: matrix.data for pair in policy.lora[0].matrices.values() for matrix in pair}
        try:
            for name, pair in policy.lora[0].matrices.items():
                for side, matrix in enumerate(pair):
                    matrix.data = first.matrices[name][side].to(matrix) if first else torch.zeros_like(matrix)
            policy.transformer.eval()
            yield policy
        finally:
            policy.transformer.train(was_training)
            for matrix, values in trained.items():
                matrix.data = values

    def _load(self, policy: LanguageModel) -> LanguageModel:
        if fingerprint(self._saved.merged().weights) != self.fingerprint:
            raise UserError(f"{self._saved.path} has changed since this run started from it. Put it back, and resume.")
        return self._saved.merged().load(policy.runtime, torch.float32)
