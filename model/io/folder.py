"""Open, load and save models. A saved model is a standard transformers folder, which loads without Kindling."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from ...device.errors import UserError
from ...device.memory import is_out_of_memory, release_memory
from ...device.precision import dtype_name
from ...device.proof.ledger import Proof
from ...device.proof.trial import describe_error
from ...device.runtime import Runtime
from ..backbone import Backbone
from ..config import TASK_NAMES, Task
from ..frozen import build_frozen
from ..hf.config import Config, HfConfig
from ..inference.prefix_cache import PrefixCache
from ..int8.build import build_int8
from ..lora import Adapter, attach, merge
from ..text.tokenizer import Tokenizer
from .adapter_folder import BaseModelRef, fingerprint, write_adapter
from .config_json import config_from_json, config_to_json
from .lineage import Lineage, read_run
from .quantized import plain_fields, read_plain_weights
from .storage import read_json, write_json, write_tensors
from .weights import (
    WEIGHTS_FILE,
    LazyWeights,
    Weights,
    build_model,
    check_weights,
    stored_weights,
    to_hf_weights,
    zero_score_head,
)


@dataclass
class LanguageModel:
    """A transformer that is loaded on a device, with its tokenizer and its training history."""

    transformer: Backbone
    tokenizer: Tokenizer
    runtime: Runtime
    lineage: Lineage = field(default_factory=Lineage)
    lora: tuple[Adapter, BaseModelRef] | None = None  # The attached adapter and its base model.
    prefix_cache: PrefixCache | None = None  # Chat and the server keep earlier conversations' KV cache here.
    quantize: str | None = None  # "int8" if its matrices are held in 8 bits.

    @property
    def context(self) -> int:
        """The length of the context window, in tokens."""
        return self.transformer.config.max_position_embeddings

    def save(self, folder: Path, state: Weights | None = None) -> None:
        """Write the model to `folder`, or only the adapter if it has one.

        For a model that is sharded across ranks, pass the gathered state dict as `state`.
        """
        if self.quantize:
            raise UserError("A model that was loaded in 8 bits cannot be saved. Use `kindling export` on its source.")
        config = self.transformer.config
        self.tokenizer.save(folder)
        if self.lora:
            write_adapter(folder, *self.lora, config)
        else:
            state = state or self.transformer.state_dict()
            weights = stored_weights(config, state) if isinstance(config, HfConfig) else to_hf_weights(state)
            write_tensors(folder / WEIGHTS_FILE, dict(weights))
            write_config(folder, config, self.tokenizer, self.transformer.dtype)


@dataclass(frozen=True)
class SavedModel:
    """A model that has been found and checked, but whose weights are still on disk."""

    path: Path
    config: Config
    weights: Weights = field(repr=False)  # The adapter is not merged into these.
    tokenizer: Tokenizer
    lineage: Lineage
    base: BaseModelRef  # Says where `weights` come from.
    adapter: Adapter | None = None
    quantize: str | None = None  # With "int8", `load` merges the adapter and holds the matrices in 8 bits.

    def __post_init__(self) -> None:
        if len(self.tokenizer) > self.config.vocab_size:
            raise UserError(
                f"{self.path}: the tokenizer has {len(self.tokenizer):,} tokens, but the model has only "
                f"{self.config.vocab_size:,}. Use the tokenizer that the model was trained with."
            )

    def merged(self) -> "SavedModel":
        """Return the model with its adapter, if it has one, merged into the weights."""
        if not self.adapter:
            return self
        return replace(self, weights=merge(self.weights, self.adapter), adapter=None)

    def require(self, task: Task) -> "SavedModel":
        """Return the model. Raise `UserError` if its head is for a different task."""
        if self.config.task != task:
            needed = "a language or chat model" if task == "text" else TASK_NAMES[task]
            raise UserError(
                f"{self.path} is {TASK_NAMES[self.config.task]}, but {needed} is needed here. Choose another model."
            )
        return self

    def with_head(self, task: Task, head: Weights | None = None) -> "SavedModel":
        """Return the same backbone as a classifier. Its score head starts at zero unless `head` is given."""
        config = replace(self.config, task=task)
        head_weights = head or zero_score_head(config)
        backbone_names = [name for name in self.weights if name.startswith("model.")]

        def get_tensor(name: str) -> torch.Tensor:
            return head_weights[name] if name in head_weights else self.weights[name]

        return replace(self, config=config, weights=LazyWeights([*backbone_names, *head_weights], get_tensor))

    def load(self, runtime: Runtime, dtype: torch.dtype | None = None) -> LanguageModel:
        """Load the weights onto the device, in the runtime's dtype by default. Training asks for float32."""
        if self.quantize:
            merged = self.merged()
            return merged._load(runtime, lambda on: build_int8(self.config, merged.weights, on), training=False)
        return self._load(
            runtime, lambda on: build_model(self.config, self.weights, on.device, dtype or on.dtype), dtype is not None
        )

    def load_frozen(self, runtime: Runtime, storage: str | None) -> LanguageModel:
        """Load the model for LoRA training: the adapter is float32, and the frozen base is stored as `storage`.

        By default, that is the type that the model computes in.
        """
        return self._load(
            runtime, lambda on: build_frozen(self.config, self.weights, on, storage or dtype_name(on.dtype)), True
        )

    def fingerprinted_base(self) -> BaseModelRef:
        return replace(self.base, fingerprint=fingerprint(self.weights))

    def _load(self, runtime: Runtime, build: Callable[[Runtime], Backbone], training: bool) -> LanguageModel:
        """Build the model, and build it again for float32 if half precision fails on its real weights."""
        runtime = runtime.proved_for(self.config.hidden_size, self.config.intermediate_size, training)
        transformer = build(runtime)
        transformer.use_stock_attention(runtime)
        if fault := _half_precision_fault(transformer, runtime, self.tokenizer):
            in_float32 = runtime.following(fault)
            del transformer
            release_memory(runtime.device)
            return self._load(in_float32, build, training)
        lora = None
        if self.adapter:
            lora = (attach(transformer, self.adapter), self.fingerprinted_base())
        model = LanguageModel(transformer.eval(), self.tokenizer, runtime, self.lineage, lora, quantize=self.quantize)
        if isinstance(self.config, HfConfig):
            from ..hf.probe import measure_fast_paths

            measure_fast_paths(model)
        return model


@torch.no_grad()
def _half_precision_fault(transformer: Backbone, runtime: Runtime, tokenizer: Tokenizer) -> Proof | None:
    """Run a few tokens. Some families overflow float16, and some use an operator that lacks a half-precision form."""
    if runtime.dtype == torch.float32 or (
        runtime.dtype == torch.bfloat16 and not isinstance(transformer.config, HfConfig)
    ):
        return None
    ids = runtime.put(torch.tensor([tokenizer.start_of_text + tokenizer.encode("Hello!\nWhat is 1 + 1?")]))
    fault = partial(Proof, "half precision", f"{dtype_name(runtime.dtype)}, this {transformer.config.model_type} model")
    try:
        with runtime.autocast(enabled=transformer.dtype != runtime.dtype):
            hidden = transformer(ids[:, : transformer.config.max_position_embeddings]).hidden
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return fault("raised", describe_error(error))
    return None if hidden.isfinite().all() else fault("wrong", "the model's values are not finite in it")


def open_folder(folder: Path, hub_id: str | None = None) -> SavedModel:
    """Open and check a transformers folder. Give `hub_id` if the folder is a download from the Hub."""
    run = read_run(folder)
    config = read_config(folder, hub_id)
    tokenizer = _without_spare_tokens(Tokenizer.load(folder), config.vocab_size)
    check_tokenizer(folder, tokenizer)
    weights = check_weights(config, read_plain_weights(folder), hub_id or folder)
    base = BaseModelRef(hub_id, revision=folder.name) if hub_id else BaseModelRef(str(folder.resolve()))
    if run:
        lineage = Lineage.from_json(run)
    else:
        lineage = Lineage(origin=hub_id or folder.resolve().name, chats=bool(tokenizer.template))
    return SavedModel(folder, config, weights, tokenizer, lineage, base)


def _without_spare_tokens(tokenizer: Tokenizer, vocab_size: int) -> Tokenizer:
    """Drop the control tokens that the model has no embedding for and never meets, such as Gemma 3's for images."""
    spare = {
        token
        for token, index in tokenizer.control.items()
        if index >= vocab_size and index not in tokenizer.stop_ids and token not in (tokenizer.template or "")
    }
    spare.discard(tokenizer.roles.get("bos_token", ""))
    if not spare:
        return tokenizer
    added = [token for token in tokenizer.definition["added_tokens"] if token["content"] not in spare]
    roles = {role: token for role, token in tokenizer.roles.items() if token not in spare}
    return replace(tokenizer, definition=tokenizer.definition | {"added_tokens": added}, roles=roles)


def check_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    """Raise `UserError` if the folder's run.json records a different tokenizer."""
    run = read_run(folder) or {}
    if run.get("tokenizer", tokenizer.fingerprint) != tokenizer.fingerprint:
        raise UserError(f"The weights in {folder} were trained with another tokenizer. Put the original one back.")


def read_config(folder: Path, hub_id: str | None = None) -> Config:
    fields = read_json(folder / "config.json")
    try:
        return config_from_json(plain_fields(fields))
    except UserError as error:
        raise UserError(f"{hub_id or folder}: in config.json, {error}") from None


def write_config(folder: Path, config: Config, tokenizer: Tokenizer, dtype: torch.dtype) -> None:
    """Write the config files. Call this last, because a folder that has a config.json counts as complete."""
    token_ids = {f"{role}_token_id": tokenizer.role_id(role) for role in ("bos", "eos", "pad")}
    if config.task == "text":
        write_json(folder / "generation_config.json", token_ids | {"eos_token_id": tokenizer.stop_ids})
    write_json(folder / "config.json", config_to_json(config) | token_ids | {"dtype": dtype_name(dtype)})
