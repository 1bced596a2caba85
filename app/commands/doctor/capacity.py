"""How fast a device trains, and the largest models that it holds."""

from dataclasses import replace

from ....device.runtime import Runtime
from ....device.training import training_on
from ....formats.config import ModelConfig
from ....model.language_model import LanguageModel
from ....model.transformer import new_model
from ....text.vocabulary import byte_tokenizer
from ....trainer.planning.memory import MemoryEstimator, MicroBatching
from ....trainer.planning.presets import PRESETS
from ....trainer.planning.speed import tokens_per_second
from ....trainer.settings import SIZES

SPEED_PRESET = "26m"
ROW_LENGTH = 1024
PUBLIC_SHAPES = {
    "135M": ModelConfig(49152, 576, 30, 9, 3, 64, 1536, "llama"),  # SmolLM2
    "360M": ModelConfig(49152, 960, 32, 15, 5, 64, 2560, "llama"),
    "0.6B": ModelConfig(151936, 1024, 28, 16, 8, 128, 3072),  # Qwen3
    "1.2B": ModelConfig(128256, 2048, 16, 32, 8, 64, 8192, "llama"),  # Llama 3.2
    "1.7B": ModelConfig(151936, 2048, 28, 16, 8, 128, 6144),
    "3.2B": ModelConfig(128256, 3072, 28, 24, 8, 128, 8192, "llama"),
    "4B": ModelConfig(151936, 2560, 36, 32, 8, 128, 9728),
    "8B": ModelConfig(151936, 4096, 36, 32, 8, 128, 12288, tie_word_embeddings=False),
    "14B": ModelConfig(151936, 5120, 40, 40, 8, 128, 17408, tie_word_embeddings=False),
    "32B": ModelConfig(151936, 5120, 64, 64, 8, 128, 25600, tie_word_embeddings=False),
}


def training_speed(runtime: Runtime) -> float:
    """Return the tokens per second of forward and backward passes."""
    model = LanguageModel(new_model(PRESETS[SPEED_PRESET], seed=0).to(runtime.device), byte_tokenizer(), runtime)
    if runtime.is_accelerator:
        batch_size, seq_len = 4, 512
    elif runtime.matmul_dtype == runtime.dtype:
        batch_size, seq_len = 2, 512
    else:  # A CPU that emulates a precision can be a hundred times slower in it.
        batch_size, seq_len = 1, 32
    with training_on(runtime.device):
        return tokens_per_second(model, MicroBatching(batch_size, gradient_checkpointing=False), seq_len)


def what_fits(runtime: Runtime, available: float) -> dict[str, str]:
    """Return the largest model for each way of training, with one row of 1,024 tokens and gradient checkpointing."""
    full = MemoryEstimator(PRESETS[SPEED_PRESET], runtime, ROW_LENGTH)
    presets = {f"--preset {name}": PRESETS[name] for name in SIZES}
    ways = {
        "a new model": (replace(full, optimizer="muon"), presets),
        "tuning every weight": (full, PUBLIC_SHAPES),
        "LoRA, 16-bit base": (replace(full, lora_rank=16, base_dtype="bfloat16"), PUBLIC_SHAPES),
        "LoRA, 4-bit base": (replace(full, lora_rank=16, base_dtype="int4"), PUBLIC_SHAPES),
    }
    largest = {}
    for way, (estimator, shapes) in ways.items():
        fitting = [name for name, config in shapes.items() if replace(estimator, config=config).fit(available, 1, None)]
        largest[way] = fitting[-1] if fitting else "nothing"
    return largest
