"""Make the default models that a run on the starter data lacks, as `kindling dpo` does in an empty folder."""

import logging
from collections.abc import Iterator
from typing import Any

from ..base.errors import UserError
from ..base.settings import Settings
from ..formats.lookup import PUBLIC_MODEL, missing_model
from ..formats.run import read_run
from .algorithm import Stage
from .algorithms.pretrain import PRETRAIN
from .algorithms.sft import SFT
from .settings import TrainSettings

log = logging.getLogger(__name__)

STAGE_THAT_MAKES: dict[str, Stage[Any, Any]] = {"pretrain": PRETRAIN, "full_sft": SFT}


def default_models(settings: Settings) -> dict[str, str]:
    """Return the model flags that are at their default, where an earlier stage makes that model."""
    flags = settings.flags()
    values = settings.flat()
    return {
        flag: values[flag]
        for flag in ("teacher", "from_weight")
        if flag in flags and values[flag] == flags[flag].default and values[flag] in STAGE_THAT_MAKES
    }


def missing_stages(settings: TrainSettings) -> Iterator[tuple[Stage[Any, Any], TrainSettings]]:
    """Yield the stages to run first. A run on the starter data makes the default models that it lacks."""
    root = settings.output.root
    has_own_data = bool(settings.data.data_path)
    for flag, name in default_models(settings).items():
        stage = STAGE_THAT_MAKES[name]
        run = read_run(root / name)
        was_stopped = bool(run and run.status == "training" and run.lineage.starter and not has_own_data)
        problem = None if was_stopped else missing_model(name, root)
        if problem and has_own_data:
            options = [
                f"--{flag} {PUBLIC_MODEL}   a public model that already speaks",
                f"kindling {stage.name} --data_path YOUR_DATA   first, to make your own",
            ]
            if stage is PRETRAIN:
                options.append("--from_weight none   a new model that learns from this data alone")
            raise UserError("\n  ".join([f"{problem}\nChoose a model for --{flag}:", *options]))
        if problem or was_stopped:
            log.info(f"There is no {name} model yet, so it is first made from the starter data.")
            inherited = settings.model.flat() | settings.vocabulary.flat() | settings.hardware.flat()
            inherited |= {"save_dir": settings.output.save_dir, "seed": settings.optimization.seed}
            values = {key: value for key, value in inherited.items() if key != "from_weight" and value != name}
            yield stage, stage.settings.from_flat(values | {"from_resume": was_stopped}, explicit=())
