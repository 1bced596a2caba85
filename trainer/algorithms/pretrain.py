"""Pretraining: predict every next token of plain text (Radford et al. 2018). The loss is the one in `sft.py`.

Documents are joined by <|endoftext|> and cut into full sequences, so nothing is padded. Attention may look back across
a document's start. The model learns that there is nothing to find there, and plain causal attention is the fastest.

A model that sees the same sequences for many epochs learns them by heart. So each epoch cuts the text at other
places, and the plan adds regularization (`planning/optimization.py`).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...base.errors import UserError
from ...base.settings import setting
from ...dataset.order import shuffled
from ...dataset.packing import TextRows
from ...dataset.starter import starter_text
from ...device.distributed.world import World
from ...model.language_model import LanguageModel
from ..algorithm import MicroBatch, Stage, Step, StepData
from ..data import PackedData
from ..settings import ModelSettings, OutputSettings, RepetitionSettings, TrainSettings
from .sft import NextTokenPrediction

SHIFT_STREAM = 1  # This keeps the shifts' random numbers apart from those that order the data.


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(TrainSettings):
    TITLE = "Pretraining"
    HAS_BALANCE_LOSS = True

    model: ModelSettings = ModelSettings(from_weight="none")
    output: OutputSettings = OutputSettings(save_weight="pretrain")
    repetition: RepetitionSettings = RepetitionSettings()
    embedding_init: str | None = setting(
        None,
        "how to start a new model's embeddings; cooccurrence, the default in short runs, counts neighboring tokens",
        choices=("random", "cooccurrence"),
    )
    muon_block_size: int | None = setting(
        None, "Muon halves a matrix's shorter side until it is at most this; 0 never does; automatic on a CPU", least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.repetition.decay_embeddings and self.lora.lora_rank:
            raise UserError("LoRA does not train the embeddings, so --decay_embeddings cannot apply. Leave it out.")
        if self.embedding_init and not self.model.is_new:
            raise UserError("--embedding_init is for a new model, and --from_weight names a trained one. Give one.")


class Pretraining(NextTokenPrediction):
    """An example is a sample id. Its sequence and its epoch follow from that and the seed."""

    def __init__(self, settings: PretrainSettings, data: PackedData, model: LanguageModel, world: World) -> None:
        super().__init__(settings, data, model, world)
        assert isinstance(data.train, TextRows)
        self.text = data.train
        self.seed = settings.optimization.seed
        self.shift_sequences = settings.repetition.shift_sequences

    def prepare_step(self, step: Step) -> StepData[int]:
        return StepData(updates=[step.sample_ids])

    def collate(self, examples: Sequence[int]) -> MicroBatch:
        num_rows = len(self.text)
        rows = [shuffled(num_rows, self.seed, sample_id, sample_id + 1)[0] for sample_id in examples]
        batch = self.text.batch(rows, [self._shift(epoch=sample_id // num_rows) for sample_id in examples])
        tokens = batch.to(self.model.runtime)
        return MicroBatch(tokens, count=tokens.num_labels)

    def _shift(self, epoch: int) -> int:
        if epoch == 0 or not self.shift_sequences:
            return 0
        return int(np.random.default_rng([self.seed, epoch, SHIFT_STREAM]).integers(self.text.length))


PRETRAIN = Stage(
    name="pretrain",
    settings=PretrainSettings,
    read_data=partial(PackedData, record_type="pretrain"),
    algorithm=Pretraining,
    record_type="pretrain",
    is_pretraining=True,
    starter_data=starter_text,
)
