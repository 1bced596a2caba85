"""The workloads of the speed benchmarks. Kindling and its baselines get the same model, data, precision and batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from shutil import which
from typing import Any

import torch

from ..base.errors import UserError
from ..base.files import write_json
from ..dataset.reader import text_sample
from ..dataset.settings import DataSettings
from ..dataset.starter import starter_text
from ..device.precision import dtype_name
from ..device.runtime import Runtime
from ..formats.config import Config
from ..formats.lookup import open_model
from ..formats.saved_model import SavedModel
from ..text.renderer import Renderer
from ..text.vocabulary import train_bpe
from ..trainer.planning.plan import choose_compile
from ..trainer.planning.presets import PRESETS, VOCAB_SIZE, with_experts
from .limits import matmul_flops, memory_bandwidth
from .quantization import compare_with_float32
from .sample import MAX_RECORDS, SEQ_LEN, BenchDataset, write_dataset, write_labeled_dataset
from .settings import BenchSettings
from .workers.protocol import Worker

# These batch sizes are per optimizer step.
PRETRAIN_BATCH_SIZE = 32
SFT_BATCH_SIZE = 4
LABELS_BATCH_SIZE = 32
DPO_BATCH_SIZE = 8
GRPO_PROMPTS = 8
NUM_GENERATIONS = 8
REPLY_TOKENS = 64
LORA_RANK = 8
GRPO_LEARNING_RATE = 2e-5  # It is high enough to move the reward in a few steps.

# FLOPs per weight and token.
FORWARD = 2
FORWARD_BACKWARD = 6
FORWARD_BACKWARD_FROZEN = 4  # A frozen weight needs no gradient of its own.


@dataclass(frozen=True)
class Workload:
    """One task, and the implementations that are timed on it."""

    title: str
    unit: str  # The unit of work, such as tokens.
    workers: dict[str, Worker | None]  # Kindling comes first, then the baselines. None means not installed.
    cost: float  # The FLOPs that one unit of work needs, or the bytes that it has to read.
    measure_peak: Callable[[Runtime], float] = field(default=matmul_flops)  # The machine's FLOP/s or bytes/s.
    figures: dict[str, float] = field(default_factory=dict)  # What is measured besides speed.


@dataclass
class WorkloadBuilder:
    """Builds each workload, and writes the files that it needs to `folder`."""

    settings: BenchSettings
    runtime: Runtime
    folder: Path

    def pretraining(self, preset: str) -> Workload:
        """Pretraining has no baseline. It is compared with the machine's peak FLOP/s."""
        workers: dict[str, Worker | None] = {"Kindling": self._pretrain_worker(preset=preset)}
        return Workload(f"pretraining, {preset}", "tokens", workers, _pretraining_flops(PRESETS[preset], SEQ_LEN))

    def small_steps(self, preset: str) -> Workload:
        """Both take steps as small as a short run's, in which Muon costs the most. Neither compiles."""
        rows, length, steps = 64 if self.runtime.is_accelerator else 4, 256, 10 if preset == "5m" else 3
        folder, data = self.folder / f"peer-{preset}", starter_text(self.folder)
        train_bpe(text_sample(DataSettings(data_path=(str(data),)), "pretrain"), VOCAB_SIZE).save(folder)
        write_json(folder / "config.json", PRESETS[preset].to_json())
        ours = self._pretrain_worker(
            preset=preset, max_seq_len=length, batch_size=rows, accumulation_steps=1, use_compile=0
        )
        ours.arguments["steps_per_round"] = steps
        peer = {"folder": str(folder), "data": str(data), "packs": True, "batch_size": rows, "seq_len": length}
        peer |= {"learning_rate": 1e-3, "seconds": 1e6, "steps_per_round": steps}
        peer |= {name: ours.arguments["flags"][name] for name in ("device", "dtype")}
        workers: dict[str, Worker | None] = {"Kindling": ours, "packed recipe": Worker("peer_pretraining", peer)}
        title = f"pretraining, {preset}, steps of {rows * length:,} tokens"
        return Workload(title, "tokens", workers, _pretraining_flops(PRESETS[preset], length))

    def moe(self) -> Workload:
        workers: dict[str, Worker | None] = {
            "1 of 4 experts": self._pretrain_worker(preset="26m", use_moe=1, save_weight="experts"),
            "dense": self._pretrain_worker(preset="26m"),
        }
        cost = _flops_per_token(with_experts(PRESETS["26m"], 4, 1), FORWARD_BACKWARD)
        return Workload("MoE training, 26m active", "tokens", workers, cost)

    def sft(self, lora_rank: int) -> Workload:
        """A `lora_rank` of 0 means full fine-tuning."""
        data = self._dataset("sft", self.settings.chats_path)
        # On a CPU, both trainers are fastest and use the least memory with one sequence per micro-batch.
        micro_batch_size = SFT_BATCH_SIZE if self.runtime.is_accelerator else 1
        accumulation_steps = SFT_BATCH_SIZE // micro_batch_size
        flags = {"batch_size": micro_batch_size, "accumulation_steps": accumulation_steps, "max_seq_len": SEQ_LEN}
        flags["share_prefix"] = 0  # Both then compute the same tokens.
        if lora_rank:
            flags |= self._lora_flags(lora_rank)
        trl_options = {
            "packing": True,
            "max_length": SEQ_LEN,
            "per_device_train_batch_size": micro_batch_size,
            "gradient_accumulation_steps": accumulation_steps,
        }
        workers = self._kindling_and_trl("sft", data, flags, "tokens", trl_options)
        per_weight = FORWARD_BACKWARD_FROZEN if lora_rank else FORWARD_BACKWARD
        cost = _flops_per_token(self._model.config, per_weight, data.label_fraction)
        return Workload("LoRA" if lora_rank else "full SFT", "tokens", workers, cost)

    def labels(self) -> Workload:
        """Train LoRA on a table, with a system prompt that lists its labels. Steps have about as many rows in both."""
        data = write_labeled_dataset(self.settings.labels_path, Renderer(self._model.tokenizer), self.folder)
        seq_len = 128 * math.ceil(data.max_len / 128)
        step_tokens = LABELS_BATCH_SIZE * (data.mean_tokens - data.prefix_len)
        batch_size = max(1, round(step_tokens / (seq_len - data.prefix_len)))
        flags = {"batch_size": batch_size, "max_seq_len": seq_len} | self._lora_flags(LORA_RANK)
        # On a CPU, TRL is fastest with one row per micro-batch, which needs no padding.
        micro_batch_size = LABELS_BATCH_SIZE if self.runtime.is_accelerator else 1
        trl_options = {
            "max_length": seq_len,
            "per_device_train_batch_size": micro_batch_size,
            "gradient_accumulation_steps": LABELS_BATCH_SIZE // micro_batch_size,
        }
        workers = self._kindling_and_trl("sft", data, flags, "conversations", trl_options)
        tokens_per_row = (step_tokens + data.prefix_len) / LABELS_BATCH_SIZE
        label_fraction = data.label_fraction * data.mean_tokens / tokens_per_row
        cost = tokens_per_row * _flops_per_token(self._model.config, FORWARD_BACKWARD_FROZEN, label_fraction)
        return Workload("LoRA, all labels in the prompt", "rows", workers, cost)

    def dpo(self) -> Workload:
        """The data has just enough pairs, so that no reference log-probability is computed outside the timed steps."""
        steps = 1 + self.settings.rounds * self._steps_per_round
        data = self._dataset("dpo", self.settings.pairs_path, DPO_BATCH_SIZE * steps)
        flags = {"batch_size": DPO_BATCH_SIZE, "max_seq_len": SEQ_LEN, "sft_weight": 0}
        trl_options = {"per_device_train_batch_size": DPO_BATCH_SIZE, "max_length": SEQ_LEN}
        workers = self._kindling_and_trl("dpo", data, flags, "count", trl_options)
        per_weight = FORWARD_BACKWARD + FORWARD  # The policy is trained, and the reference model only runs forward.
        cost = data.mean_tokens * _flops_per_token(self._model.config, per_weight, data.label_fraction)
        return Workload("DPO", "pairs", workers, cost)

    def grpo(self) -> Workload:
        """The reward differs between replies, so that no group is dropped. Both trainers count their sampled tokens.

        Every step has the same prompts, and both have one learning rate, so the rewards should rise alike.
        """
        data = self._dataset("grpo", self.settings.prompts_path, GRPO_PROMPTS)
        reward_file = self.folder / "reward.py"
        reward_file.write_text("def spaces(reply):\n    return reply.count(' ')\n", encoding="utf-8")
        flags: dict[str, Any] = {
            "batch_size": GRPO_PROMPTS if self.runtime.is_accelerator else 1,
            "accumulation_steps": 1 if self.runtime.is_accelerator else GRPO_PROMPTS,
            "num_generations": NUM_GENERATIONS,
            "max_gen_len": REPLY_TOKENS,
            "reward": f"{reward_file}:spaces",
            "learning_rate": GRPO_LEARNING_RATE,
            "max_steps": 2 + self.settings.rounds * self._steps_per_round,
        }
        trl_options = {
            "per_device_train_batch_size": NUM_GENERATIONS * flags["batch_size"],
            "gradient_accumulation_steps": flags["accumulation_steps"],
            "num_generations": NUM_GENERATIONS,
            "max_completion_length": REPLY_TOKENS,
            "learning_rate": GRPO_LEARNING_RATE,
        }
        workers = self._kindling_and_trl("grpo", data, flags, "count", trl_options)
        per_weight = FORWARD + FORWARD_BACKWARD  # Each token is sampled, and then trained on.
        prompt_cost = _flops_per_token(self._model.config, per_weight, label_fraction=0) * data.mean_tokens
        # A prompt's cost is spread over all the tokens that are sampled from it.
        cost = _flops_per_token(self._model.config, per_weight) + prompt_cost / (NUM_GENERATIONS * REPLY_TOKENS)
        title = f"GRPO, {GRPO_PROMPTS * NUM_GENERATIONS} x {REPLY_TOKENS} tokens"
        return Workload(title, "sampled tokens", workers, cost)

    def quantized_decoding(self, quantize: str) -> Workload:
        """llama.cpp runs q8_0, or the same blocks in q4_0. transformers has no such weights, so it runs floats."""
        figures = compare_with_float32(self._model, self.settings.hardware.runtime(), quantize)
        return replace(self.decoding(quantize), figures=figures)

    def decoding(self, quantize: str | None = None, replies: int = 1) -> Workload:
        """Decoding reads every active weight for each step, so it is compared with the memory bandwidth."""
        questions = [
            "Write a long story about the sea.",
            *(f"{n} sailors set out. Tell their story." for n in range(2, replies + 1)),
        ]
        renderer = Renderer(self._model.tokenizer)
        dtype = self.settings.hardware.runtime().dtype  # Training may use another dtype.
        arguments = {
            "folder": str(self._model.path),
            "prompts": [renderer.prompt([{"role": "user", "content": question}]) for question in questions],
            "max_new_tokens": REPLY_TOKENS * (2 if replies == 1 else 1),
            "device": str(self.runtime.device),
            "dtype": dtype_name(dtype),
            "quantize": quantize,
        }
        workers: dict[str, Worker | None] = {
            name: Worker("decoding", arguments | {"engine": name}) for name in ("Kindling", "transformers", "llama.cpp")
        }
        if not which("llama-server"):
            workers["llama.cpp"] = None
        if replies > 1:
            del workers["transformers"]
        cost = self._model.config.parameters(active=True) * {None: dtype.itemsize, "int8": 1, "int4": 0.5}[quantize]
        title = f"decoding, batch {replies}, {quantize or dtype_name(dtype)}"
        return Workload(title, "tokens", workers, cost / replies, memory_bandwidth)

    @cached_property
    def _model(self) -> SavedModel:
        saved = open_model(self.settings.load_from, Path("out")).require("text")
        if saved.adapter or not saved.path.is_dir():
            raise UserError(
                f"The baselines need a full model in a transformers folder. Use `kindling export` on {saved.path}."
            )
        return saved

    @property
    def _steps_per_round(self) -> int:
        return 10 if self.runtime.is_accelerator else 1

    def _lora_flags(self, rank: int) -> dict[str, int]:
        """PEFT adapts every block, so Kindling must too, whatever its default is for the data."""
        return {"lora_rank": rank, "lora_layers": self._model.config.num_hidden_layers}

    def _training_arguments(self, command: str, flags: dict[str, Any], unit: str) -> dict[str, Any]:
        """Return the arguments of a training worker. Its run neither evaluates nor saves while it is timed."""
        defaults = {
            "save_dir": str(self.folder),
            "overwrite": 1,
            "device": str(self.runtime.device),
            "dtype": dtype_name(self.runtime.dtype),
            "max_steps": 10_000,
            "val_fraction": 0,
            "val_interval": 10_000,
            "save_interval": 10_000,
            "use_compile": 0,
        }
        return {"command": command, "flags": defaults | flags, "unit": unit, "steps_per_round": self._steps_per_round}

    def _pretrain_worker(self, **model_flags: Any) -> Worker:
        """The model is compiled if a long run would compile it. The batch is a little smaller than such a run's."""
        micro_batch_size = self.runtime.capabilities.micro_batch_tokens // SEQ_LEN
        flags = {
            "data_path": str(starter_text(self.folder)),
            "vocab_size": VOCAB_SIZE,
            "max_seq_len": SEQ_LEN,
            "batch_size": micro_batch_size,
            "accumulation_steps": max(1, PRETRAIN_BATCH_SIZE // micro_batch_size),
            "use_compile": int(choose_compile(None, False, self.runtime, math.inf)[0]),
        }
        return Worker("our_training", self._training_arguments("pretrain", flags | model_flags, "tokens"))

    def _kindling_and_trl(
        self, command: str, data: BenchDataset, flags: dict[str, Any], unit: str, trl_options: dict[str, Any]
    ) -> dict[str, Worker | None]:
        common = {"from_weight": str(self._model.path), "data_path": str(data.path), "optimizer": "adamw"}
        arguments = self._training_arguments(command, flags | common | {"replay": 0}, unit)  # TRL rehearses nothing.
        trl = None
        if find_spec("trl") and find_spec("peft"):
            if torch.get_device_module(self.runtime.device).device_count() > 1:
                raise UserError("TRL would use every GPU. Hide all but one, for example with CUDA_VISIBLE_DEVICES=0.")
            trl = Worker("trl_training", arguments | {"trl_options": trl_options})
        return {"Kindling": Worker("our_training", arguments), "TRL": trl}

    def _dataset(self, stage: str, path: str | None, count: int = MAX_RECORDS) -> BenchDataset:
        return write_dataset(stage, path, Renderer(self._model.tokenizer), count, self.folder)


def _pretraining_flops(config: Config, length: int) -> float:
    """Causal attention has two matmuls, each over half of the sequence on average."""
    attention = config.num_hidden_layers * config.num_attention_heads * config.head_dim * length
    return _flops_per_token(config, FORWARD_BACKWARD) + FORWARD_BACKWARD * attention


def _flops_per_token(config: Config, per_weight: int, label_fraction: float = 1) -> float:
    """Return the FLOPs of a token's weight matmuls. Only the fraction of tokens that have a label need the LM head."""
    weights = replace(config, tie_word_embeddings=True).parameters(active=True)  # The input embedding is no matmul.
    head_weights = config.vocab_size * config.hidden_size
    return per_weight * (weights - head_weights * (1 - label_fraction))
