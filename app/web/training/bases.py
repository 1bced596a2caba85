"""Suggest public models to start from, by what fits this machine."""

from ....device.memory import total_memory
from ....device.runtime import Runtime
from ....formats.lookup import PUBLIC_MODEL
from ....trainer.planning.memory import MemoryEstimator
from ...commands.doctor.capacity import PUBLIC_SHAPES, ROW_LENGTH

# Each public model, smallest first, with the key of its shape or of one about as large.
PUBLIC_MODELS = {
    PUBLIC_MODEL: "135M",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "360M",
    "ibm-granite/granite-4.0-350m": "360M",
    "Qwen/Qwen3-1.7B": "1.7B",
    "HuggingFaceTB/SmolLM3-3B": "3.2B",
    "Qwen/Qwen3-4B": "4B",
    "Qwen/Qwen3-8B": "8B",
}
MAX_CPU_PARAMETERS = 5e8  # A larger model fits, but a CPU would take days to tune it.
MAX_DEFAULT_PARAMETERS = 2e9  # A larger one learns little in the few minutes of a first run.


def suggested_bases(runtime: Runtime) -> list[str]:
    """Return the public models that LoRA can tune here. The default comes first."""
    memory = total_memory(runtime.device)

    def fits(name: str, max_parameters: float) -> bool:
        config = PUBLIC_SHAPES[PUBLIC_MODELS[name]]
        estimator = MemoryEstimator(config, runtime, ROW_LENGTH, lora_rank=16)
        return config.parameters() <= max_parameters and estimator.fit(memory, 1, None) is not None

    if not runtime.is_accelerator:
        return [name for name in PUBLIC_MODELS if name == PUBLIC_MODEL or fits(name, MAX_CPU_PARAMETERS)]
    default = next((name for name in reversed(PUBLIC_MODELS) if fits(name, MAX_DEFAULT_PARAMETERS)), PUBLIC_MODEL)
    return list(dict.fromkeys([default, *(name for name in PUBLIC_MODELS if fits(name, float("inf")))]))
