"""What a user can ask of a training run. None leaves a value open, and `planning/` then decides it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ..base.errors import UserError
from ..base.settings import Settings, setting
from ..dataset.files.paths import split_weight
from ..dataset.settings import SplitSettings
from ..device.settings import DeviceSettings
from ..formats.replacement import STAGING_SUFFIX
from ..model.quantized.frozen import STORAGES
from ..text.vocabulary import MIN_VOCAB_SIZE
from .optimizer import OPTIMIZERS

RUN_LIMITS = ("epochs", "max_steps", "minutes")
# These name the shapes in planning/presets.py. The automatic choice is among `SIZES`, smallest first.
SIZES = ("1m", "2m", "5m", "8m", "15m", "26m", "64m", "125m", "350m")
PRESET_NAMES = (*SIZES, "minimind-64m", "minimind-198m-moe")


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Settings):
    TITLE = "Output"

    save_dir: str = setting("out", "the folder that holds every stage's results")
    save_weight: str = setting("", "the name of this run's folder in --save_dir")
    overwrite: bool = setting(False, "replace a model of that name, once the new one is complete")

    @property
    def root(self) -> Path:
        return Path(self.save_dir).expanduser()

    @property
    def folder(self) -> Path:
        name = self.save_weight
        if not name or name.startswith(".") or Path(name).name != name:
            raise UserError(f"--save_weight must be a plain name, not {name!r}. Choose the place with --save_dir.")
        if name.endswith(STAGING_SUFFIX):
            raise UserError(f"A name that ends in {STAGING_SUFFIX} is Kindling's own. Choose another --save_weight.")
        folder = self.root / name
        if re.search("[\\ud800-\\udfff]", str(folder.absolute())):  # safetensors could write there, and never read.
            raise UserError(f"{str(folder.absolute())!a} is not valid UTF-8. Choose another name or --save_dir.")
        return folder


@dataclass(frozen=True, kw_only=True)
class VocabularySettings(Settings):
    TITLE = "New tokenizer"

    vocab_size: int | None = setting(
        None, "the vocabulary size; 6400 by default, or less for little text", least=MIN_VOCAB_SIZE + 1, most=1 << 18
    )
    tokenizer_type: str | None = setting(
        None, "the tokenizer's algorithm; bpe by default", choices=("bpe", "sentencepiece")
    )


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    TITLE = "Model"

    from_weight: str = setting(
        "full_sft", "the model to start from: a stage name, folder, Hub id, .gguf or .pth file; none for a new model"
    )
    tokenizer: str | None = setting(
        None, "a tokenizer's folder, stage name or Hub id; by default a new model trains one on the data"
    )
    preset: str | None = setting(
        None, "the size of a new model; by default it suits the data and the time", choices=PRESET_NAMES
    )
    hidden_size: int | None = setting(None, "the width of a new model", least=8, most=16384)
    num_hidden_layers: int | None = setting(None, "the number of blocks in a new model", least=1, most=256)
    num_attention_heads: int | None = setting(None, "the number of query heads; by default each is 64 wide", least=1)
    num_key_value_heads: int | None = setting(None, "the number of key-value heads; half as many by default", least=1)
    use_moe: bool | None = setting(None, "make each feed-forward layer a mixture of experts")
    num_experts: int | None = setting(None, "the number of experts in each layer; 4 by default", least=2, most=512)
    num_experts_per_tok: int | None = setting(None, "the number of experts that each token uses; 1 by default", least=1)

    @property
    def is_new(self) -> bool:
        """Whether the model is trained from scratch."""
        return self.from_weight.lower() == "none"


@dataclass(frozen=True, kw_only=True)
class LoraSettings(Settings):
    TITLE = "LoRA"

    lora_rank: int = setting(0, "train a LoRA adapter of this rank; 0 trains every weight", least=0, most=1024)
    lora_alpha: float | None = setting(None, "scales the adapter by alpha / rank; twice the rank by default", above=0)
    lora_dropout: float | None = setting(None, "dropout on the adapter's input; 0 by default", least=0, most=0.9)
    lora_targets: str | None = setting(None, "the kinds of layer to adapt, such as q_proj,v_proj; all by default")
    lora_layers: int | None = setting(
        None, "adapt only the last N blocks; all by default, or two thirds for short answers", least=1
    )
    base_dtype: str | None = setting(
        None,
        "how the frozen base is stored; int4 and nf4 have 4 bits; the same as --dtype by default",
        choices=STORAGES,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        unused = [name for name, value in self.flat().items() if value]
        if unused and not self.lora_rank:
            raise UserError(f"--{unused[0]} applies only to LoRA. Add --lora_rank 16, or leave it out.")


@dataclass(frozen=True, kw_only=True)
class OptimizationSettings(Settings):
    TITLE = "Optimization"

    epochs: int | None = setting(None, "stop after this many passes over the data", least=1)
    max_steps: int | None = setting(None, "stop after this many training steps; the data repeats as needed", least=1)
    minutes: float | None = setting(
        None, "stop after this time, with the learning rate decayed; the first limit reached ends the run", above=0
    )
    max_seq_len: int | None = setting(
        None, "the sequence length in tokens; by default it fits the data", least=2, most=1 << 17
    )
    batch_size: int | None = setting(
        None, "the sequences, or in RL the prompts, in one micro-batch; by default it suits the run", least=1
    )
    accumulation_steps: int | None = setting(None, "the micro-batches in one update", least=1)
    optimizer: str | None = setting(
        None,
        "by default muon for models pretrained here and for LoRA on a narrow task, and otherwise adamw",
        choices=tuple(OPTIMIZERS),
    )
    learning_rate: float | None = setting(
        None, "the peak learning rate, on AdamW's scale; by default it suits the model", above=0
    )
    weight_decay: float | None = setting(
        None,
        "the weight decay of the blocks' matrices; 0.1 by default, and more in many epochs of pretraining",
        least=0,
    )
    grad_clip: float = setting(1.0, "the maximum gradient norm; 0 turns clipping off", least=0)
    router_aux_loss_coef: float | None = setting(
        None, "the weight of the experts' load balancing loss; 0.01 by default", least=0
    )
    keep: str | None = setting(
        None,
        "the weights to save: those that did best in validation, or the last; by default best for pretrain alone",
        choices=("best", "last"),
    )
    patience: int | None = setting(
        None, "after this many validations without improvement, decay the learning rate and stop; 0 never does", least=0
    )
    seed: int = setting(0, "the random seed for weight initialization and data order", least=0, most=2**63 - 1)

    @property
    def has_limit(self) -> bool:
        """Whether the user said when the run should end."""
        return bool(self.epochs or self.max_steps or self.minutes)


@dataclass(frozen=True, kw_only=True)
class RepetitionSettings(Settings):
    """What keeps pretraining from memorizing a text that it repeats."""

    TITLE = "Many epochs"

    decay_embeddings: bool | None = setting(None, "apply weight decay to the embeddings too; by default in many epochs")
    average_weights: bool | None = setting(
        None, "validate and save a moving average of the weights; by default in many epochs"
    )
    shift_sequences: bool = setting(True, "cut the text into sequences at other places in each epoch")


@dataclass(frozen=True, kw_only=True)
class PerformanceSettings(Settings):
    TITLE = "Memory and speed"

    gradient_checkpointing: bool | None = setting(
        None, "recompute activations, for much less memory and a third more time; by default only if needed to fit"
    )
    max_memory: float | None = setting(
        None,
        "the gigabytes of device memory to plan for; by default all that is free; on a Mac it may be more",
        above=0,
    )
    shard: bool = setting(False, "under torchrun, shard weights, gradients and optimizer state across ranks (FSDP2)")
    use_compile: bool | None = setting(None, "use torch.compile; by default if the run is long enough to gain from it")


@dataclass(frozen=True, kw_only=True)
class MonitorSettings(Settings):
    TITLE = "Logging, validation and checkpoints"

    log_interval: int = setting(10, "the steps between lines of metrics.jsonl", least=1)
    val_interval: int | None = setting(None, "the steps between validations; by default up to 20 per run", least=1)
    save_interval: int | None = setting(None, "the steps between checkpoints; by default five minutes", least=1)
    from_resume: bool = setting(False, "continue the run in this folder from its last checkpoint")
    use_wandb: bool = setting(False, "also send the metrics to Weights & Biases")
    wandb_project: str | None = setting(None, "the Weights & Biases project; kindling by default")
    use_tensorboard: bool = setting(False, "also write the metrics for TensorBoard, in the run's folder")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.wandb_project and not self.use_wandb:
            raise UserError("--wandb_project has no effect alone. Add --use_wandb.")


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Settings):
    """The groups that every training command has. A command changes their defaults, and adds its own settings."""

    HAS_BALANCE_LOSS: ClassVar[bool] = False

    data: SplitSettings = SplitSettings()
    model: ModelSettings = ModelSettings()
    vocabulary: VocabularySettings = VocabularySettings()
    lora: LoraSettings = LoraSettings()
    optimization: OptimizationSettings = OptimizationSettings()
    hardware: DeviceSettings = DeviceSettings()
    performance: PerformanceSettings = PerformanceSettings()
    monitor: MonitorSettings = MonitorSettings()
    output: OutputSettings = OutputSettings()

    def __post_init__(self) -> None:
        super().__post_init__()
        can_shard = OPTIMIZERS[self.optimization.optimizer or "adamw"].can_shard and not self.lora.lora_rank
        if self.performance.shard and not can_shard:
            raise UserError("--shard trains every weight with AdamW. Leave it out, or drop LoRA and Muon.")
        if self.optimization.router_aux_loss_coef is not None and not self.HAS_BALANCE_LOSS:
            raise UserError("This stage has no balance loss, so --router_aux_loss_coef does not apply. Leave it out.")

    def inputs(self) -> list[str]:
        """Return the names of the models and files that the run reads."""
        names = [split_weight(path)[0] for path in (*self.data.data_path, *self.data.val_path)]
        if not self.model.is_new:
            names.append(self.model.from_weight)
        return [*names, self.model.tokenizer] if self.model.tokenizer else names


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(Settings):
    TITLE = "Optimization"

    replay: float | None = setting(
        None,
        "the share of the loss that rehearses what the model could do before; 0.25 by default, and 0 for none",
        least=0,
        most=0.9,
    )
