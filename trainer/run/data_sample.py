"""Keep a sample of a model's own data beside it, with which an export is checked."""

from pathlib import Path

from ..settings import TrainSettings


def save_data_sample(settings: TrainSettings, record_type: str | None, folder: Path) -> None:
    """Write the sample into the folder of a run that is about to start."""
