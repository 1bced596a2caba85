"""What a run is given when it names no data: the starter data, and the default models made from it."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..device.errors import UserError
from ..model.lineage import read_run
from ..model.lookup import PUBLIC_MODEL, missing_model
from .algorithm import S, Stage
from .settings import ShapeSettings, TrainSettings

log = logging.getLogger(__name__)


def missing_stages(stage: Stage[S], settings: S) -> Iterator[tuple[Stage[Any], TrainSettings]]:
    """A default model that is missing is made from the starter data, if this run is on the starter data too."""
    for flag, maker in stage.made_by.items():
        name = getattr(settings, flag)
        if name != maker.settings().save_weight:
            continue
        run = read_run(settings.root / name)
        stopped = bool(run and run["status"] == "training" and run["lineage"]["starter"] and not settings.data_path)
        missing = None if stopped else missing_model(name, settings.root)
        if missing and settings.data_path:
            raise UserError(
                f"{missing}\nChoose a model for --{flag}:\n"
                f"  --{flag} {PUBLIC_MODEL}   a public model that already speaks\n"
                f"  kindling {maker.name} --data_path YOUR_DATA   first, to make your own"
                + "\n  --from_weight none   a new model that learns from this data alone"
                * (maker.name == "pretrain")
            )
        if missing or stopped:
            log.info(f"There is no {name} model yet, so it is first made from the starter data.")
            handed_on = ("save_dir", "device", "dtype", "seed", *(field.name for field in ShapeSettings.fields()))
            given = {key: value for key in handed_on if (value := getattr(settings, key)) != name}
            yield maker, maker.settings(**given, from_resume=stopped)


def with_starter_data(stage: Stage[S], settings: S) -> S:
    if settings.data_path:
        return settings
    if stage.starter_held_out and not settings.val_path and settings.val_fraction is None:
        settings = replace(settings, val_path=(str(stage.starter_held_out(settings.root)),))
    return replace(settings, data_path=(str(stage.starter_data(settings.root)),))
