"""`kindling doctor` says what the device is, whether it computes correctly, how fast it is, and what fits on it."""

import logging
import platform
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ....base.extras import installed_version
from ....base.settings import Settings, setting
from ....device.installation import unusable_gpus
from ....device.memory import free_memory, total_memory
from ....device.precision import DTYPES, dtype_name, dtype_obstacle
from ....device.proof.fast_path import keep_proofs_in, ledger
from ....device.runtime import Runtime
from ....device.settings import DeviceSettings
from ....trainer.planning.memory import gigabytes
from ....trainer.planning.presets import PRESETS, with_experts
from ...cli.console import printable
from .capacity import PUBLIC_SHAPES, SPEED_PRESET, training_speed, what_fits
from .checks import attempt, check_compiling, check_quantized, run_checks
from .diagnosis import Diagnosis, describe_capabilities
from .rehearsal import rehearse

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(Settings):
    json: bool = setting(False, "print JSON instead of text")
    compile: bool = setting(True, "also try torch.compile, which can take a minute")
    save_dir: str = setting("out", "the folder in whose cache the proofs of fast paths are kept")
    hardware: DeviceSettings = DeviceSettings()


def doctor(settings: DoctorSettings) -> None:
    """Check every precision, or only the one that --dtype names. The exit status is 1 if a check fails."""
    keep_proofs_in(settings.save_dir, afresh=True)
    config = PRESETS[SPEED_PRESET]
    runtime = settings.hardware.runtime(config.hidden_size)
    diagnosis = Diagnosis(_machine(runtime), describe_capabilities(runtime.capabilities), unusable_gpus())
    for name in DTYPES if settings.hardware.dtype == "auto" else [settings.hardware.dtype]:
        if obstacle := dtype_obstacle(DTYPES[name], runtime.capabilities, training=True):
            diagnosis.skipped[name] = obstacle
        else:
            log.info(f"Checking {name}")
            _check_precision(diagnosis, Runtime(runtime.device, DTYPES[name]))
    _check_lora(diagnosis, runtime)
    for bits in (8, 4):
        diagnosis.checks[f"{bits}-bit weights"] = {"sampling": attempt(check_quantized, config, runtime, f"int{bits}")}
    if settings.compile and (obstacle := runtime.capabilities.compile_obstacle):
        diagnosis.skipped["torch.compile"] = obstacle
    elif settings.compile:
        log.info("Compiling a small model")
        fault = attempt(check_compiling, replace(config, vocab_size=512), runtime)
        diagnosis.checks["torch.compile"] = {"gradients": fault}
    log.info("Taking a few steps of every algorithm")
    with tempfile.TemporaryDirectory() as folder:
        diagnosis.checks[f"training in {dtype_name(runtime.dtype)}"] = rehearse(runtime, Path(folder))
    diagnosis.fits = what_fits(runtime, free_memory(runtime.device))
    diagnosis.fast_paths = list(ledger(runtime.device).proofs.values())
    print(diagnosis.to_json() if settings.json else printable(str(diagnosis)))
    if diagnosis.faults:
        sys.exit(1)


def _check_precision(diagnosis: Diagnosis, runtime: Runtime) -> None:
    """Check a dense model and a mixture of experts. If both pass, measure the training speed."""
    name, config = dtype_name(runtime.dtype), PRESETS[SPEED_PRESET]

    def measure_speed() -> None:
        diagnosis.tokens_per_second[name] = round(training_speed(runtime))

    dense, experts = run_checks(config, runtime), run_checks(with_experts(config, 4, 2), runtime)
    if not any([*dense.values(), *experts.values()]):
        dense["a larger model"] = attempt(measure_speed)
    diagnosis.checks |= {name: dense, f"{name}, experts": experts}


def _check_lora(diagnosis: Diagnosis, runtime: Runtime) -> None:
    """Check the shapes of the public model that the README fine-tunes, on a half-precision base and on 4-bit ones."""
    half = "bfloat16" if runtime.dtype == torch.float32 else dtype_name(runtime.dtype)
    for base_dtype in (half, "int4", "nf4"):
        group = f"LoRA, {base_dtype} base"
        if base_dtype == "nf4" and installed_version("bitsandbytes") == "not installed":
            diagnosis.skipped[group] = "bitsandbytes is not installed"
        elif base_dtype in DTYPES and DTYPES[base_dtype] not in runtime.capabilities.dtypes:
            diagnosis.skipped[group] = f"this card cannot compute in {base_dtype}"
        else:
            log.info(f"Checking {group}")
            diagnosis.checks[group] = run_checks(PUBLIC_SHAPES["135M"], runtime, base_dtype)


def _machine(runtime: Runtime) -> dict[str, str]:
    return {
        "device": str(runtime),
        "driver": runtime.driver,
        "memory": f"{gigabytes(free_memory(runtime.device))} free of {gigabytes(total_memory(runtime.device))}",
        "torch": str(torch.__version__),
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "kindling": installed_version("kindling-lm"),
    }
