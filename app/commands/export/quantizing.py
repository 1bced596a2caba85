"""Write a model's GGUF file in the type that was asked for. Below 8 bits, it is calibrated first."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ....base.errors import UserError
from ....base.files import temporary_path
from ....base.settings import Settings, setting
from ....base.wording import plural
from ....device.settings import DeviceSettings
from ....formats.export.defaults import exported_tokenizer
from ....formats.gguf.tensor_types import choose_types
from ....formats.rounding import round_to_nearest
from ....formats.saved_model import SavedModel
from ....trainer.calibration import Calibration
from .llama_cpp import quantize

log = logging.getLogger(__name__)

BLOCK_QUANTS = ("iq4_nl", "q4_0")
K_QUANTS = ("q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_m", "q2_k")
DEFAULT_MINUTES = 10


@dataclass(frozen=True, kw_only=True)
class CalibrationSettings(Settings):
    TITLE = "Calibration, below 8 bits"

    minutes: float | None = setting(
        None, f"calibrate for at most about this long; {DEFAULT_MINUTES} by default, and 0 only rounds", least=0
    )
    calibration_path: tuple[str, ...] = setting(
        (), "text or conversations like those that the model will meet, to calibrate on beside its own"
    )

    def prepare(self, saved: SavedModel, quant: str) -> Calibration | None:
        """Return None if the model is to be rounded plainly."""
        if self.minutes == 0:
            return None
        base, minutes = replace(saved, adapter=None), self.minutes or DEFAULT_MINUTES
        runtime = DeviceSettings().runtime(saved.config.hidden_size)
        return Calibration.prepare(base, runtime, self.calibration_path, minutes, distills=quant in BLOCK_QUANTS)


def write_gguf(
    path: Path, saved: SavedModel, name: str, quant: str, sampling: dict[str, Any], settings: CalibrationSettings
) -> None:
    """Write the model without its adapter, if it has one."""
    from ....formats.gguf import writer

    def write(target: Path, model: SavedModel, as_type: str) -> None:
        leaving = replace(model, tokenizer=exported_tokenizer(saved, for_llama_cpp=True))
        writer.write_model(target, leaving, name, as_type, sampling)

    if quant not in K_QUANTS:
        write(path, _with_blocks(saved, quant, settings) if quant in BLOCK_QUANTS else saved, quant)
        return
    with temporary_path(path) as f16_model, temporary_path(path) as statistics:
        if calibration := settings.prepare(saved, quant):
            writer.write_importance_matrix(statistics, saved.config, calibration.importance_matrix())
        write(f16_model, saved, "f16")
        fallbacks = quantize(f16_model, path, quant, statistics if calibration else None)
    if fallbacks:
        log.warning(
            f"{plural(fallbacks, 'tensor')} will use a wider type, "
            f"because {quant} needs a row length that is a multiple of 256."
        )


def _with_blocks(saved: SavedModel, quant: str, settings: CalibrationSettings) -> SavedModel:
    if quant == "q4_0" and saved.blocks:
        if settings.minutes or settings.calibration_path:
            raise UserError("These weights are in Q4_0 already. Leave --minutes and --calibration_path out.")
        log.info("These weights are in Q4_0 already, so their blocks are written as they are.")
        return saved
    types = choose_types(saved.config, quant.upper())
    if calibration := settings.prepare(saved, quant):
        return calibration.quantized(types)
    return saved.with_blocks({name: round_to_nearest(saved.weights[name], types[name]) for name in types})
