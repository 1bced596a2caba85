"""What a run checks and reports when transformers runs its model."""

import logging

from ...device.errors import UserError
from ...model.config import TASK_NAMES
from ...model.hf.config import HfConfig
from ...model.io.folder import LanguageModel
from ..data import TrainingData
from ..settings import TrainSettings

log = logging.getLogger(__name__)


def check_family_settings(settings: TrainSettings, config: HfConfig) -> None:
    """Refuse the flags that only Kindling's own transformer can follow."""
    if settings.optimization.router_aux_loss_coef is not None:
        raise UserError(f"--router_aux_loss_coef is not supported for {config.model_type}. Leave it out.")
    context = config.max_position_embeddings
    if (settings.optimization.max_seq_len or 0) > context:
        raise UserError(f"--max_seq_len is more than this model's context. Give at most {context}.")


def exceeds_context(config: object, data: TrainingData) -> bool:
    """Return whether the rows are too long. Kindling's transformer can extend its context, and others may not."""
    return isinstance(config, HfConfig) and data.size.row_length > config.max_position_embeddings


def report_family(model: LanguageModel, config: HfConfig) -> None:
    """Say what was measured on loading, and what the saved model will be."""
    from ...model.hf.config_json import has_stock_class
    from ...model.hf.probe import describe_training

    log.info(f"transformers runs this family. Measured: {describe_training(model)}.")
    if config.text_model_of:
        log.info(f"Only the text model of this {config.text_model_of} checkpoint is tuned and saved.")
    if not has_stock_class(config):
        log.warning(
            f"transformers has no class for {TASK_NAMES[config.task]} of {config.model_type}, "
            "so only Kindling will load this one."
        )
