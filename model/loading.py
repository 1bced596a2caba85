"""Load a saved model onto a device, and save one. Only this file knows that there are two kinds of backbone."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ..base.errors import UserError
from ..device.memory import is_out_of_memory, release_memory
from ..device.precision import dtype_name
from ..device.proof.fast_path import keep_proofs_in
from ..device.proof.ledger import Proof
from ..device.proof.trial import describe_error
from ..device.runtime import Runtime
from ..formats.adapter_folder import write_adapter
from ..formats.config import Config, ModelConfig
from ..formats.folder import write_config
from ..formats.lookup import open_model
from ..formats.saved_model import SavedModel
from ..formats.weights import WEIGHTS_FILE, Weights, write_tensors
from ..text.tokenizer import Tokenizer
from .backbone import Backbone
from .language_model import LanguageModel
from .lora import attach
from .quantized.filling import QUANTIZATIONS, fill_quantized
from .quantized.frozen import LayerMaker, fill_frozen, frozen_layer
from .transformer import Transformer
from .x86_runner import X86Runner


def load(
    reference: str | Path,
    device: str = "auto",
    dtype: str = "auto",
    save_dir: str | Path = "out",
    quantize: str | None = None,
) -> LanguageModel:
    """Load a model for generation, given a stage name, a folder, a Hub id or a .pth file."""
    if quantize not in (None, *QUANTIZATIONS):
        raise UserError(f"quantize must be one of {', '.join(QUANTIZATIONS)}, not {quantize!r}.")
    keep_proofs_in(save_dir)
    runtime = Runtime.choose(device, dtype)
    return load_saved(replace(open_model(str(reference), Path(save_dir)), quantize=quantize), runtime)


def load_saved(saved: SavedModel, runtime: Runtime, dtype: torch.dtype | None = None) -> LanguageModel:
    """Load the weights onto the device, in the runtime's dtype by default. Training asks for float32."""
    saved = saved.merged() if saved.quantize == "int8" else saved  # Rounding to 4 bits would erase much of an adapter.

    def build(on: Runtime) -> Backbone:
        if saved.quantize:
            return fill_quantized(meta_model(saved.config, on.dtype), saved, on)
        return meta_model(saved.config, dtype or on.dtype).fill(saved.weights, on.device)

    return _load(saved, runtime, build, training=dtype is not None and not saved.quantize)


def load_frozen(
    saved: SavedModel, runtime: Runtime, storage: str | None, make_layer: LayerMaker = frozen_layer
) -> LanguageModel:
    """Load a model for LoRA training. Its frozen base is stored as `storage`, or as the type that it computes in."""
    saved = saved.in_4_bits() if storage == "int4" else saved

    def build(on: Runtime) -> Backbone:
        kind = storage or dtype_name(on.dtype)
        return fill_frozen(meta_model(saved.config), saved.weights, on, kind, partial(make_layer, saved, on, kind))

    return _load(saved, runtime, build, training=True)


def save(model: LanguageModel, folder: Path, state: Weights | None = None) -> None:
    """Write the model to `folder`, or only its adapter if it has one. A sharded model needs its gathered `state`."""
    if model.quantize:
        raise UserError("A model that was loaded with `quantize` cannot be saved. Use `kindling export` on its source.")
    backbone = model.backbone
    model.tokenizer.save(folder)
    if model.lora:
        write_adapter(folder, *model.lora, backbone.config)
    else:
        weights = backbone.named_weights(state or backbone.state_dict())
        write_tensors(folder / WEIGHTS_FILE, backbone.config.to_checkpoint(weights))
        write_config(folder, backbone.config, model.tokenizer, backbone.dtype)


def meta_model(config: Config, dtype: torch.dtype = torch.float32) -> Backbone:
    """Return a network on the meta device, whose parameters have shapes but take no memory."""
    if not isinstance(config, ModelConfig):
        from .hf.backbone import HfBackbone

        return HfBackbone(config, dtype)
    with torch.device("meta"):
        backbone = Transformer(config)
    for weight in backbone.parameters():  # `to(dtype)` would round RoPE's frequencies too.
        weight.data = weight.data.to(dtype)
    return backbone


def _load(saved: SavedModel, runtime: Runtime, build: Callable[[Runtime], Backbone], training: bool) -> LanguageModel:
    """Build the model, and build it again for float32 if half precision fails on its real weights."""
    runtime = runtime.proved_for(saved.config.hidden_size, saved.config.intermediate_size, training)
    backbone = build(runtime)
    backbone.use_stock_attention(runtime)
    is_ours = isinstance(backbone, Transformer)
    may_fail = runtime.dtype == torch.float16 or (runtime.dtype == torch.bfloat16 and not is_ours)
    if may_fail and (fault := _half_precision_fault(backbone, runtime, saved.tokenizer)):
        in_float32 = runtime.following(fault)
        del backbone
        release_memory(runtime.device)
        return _load(saved, in_float32, build, training)
    lora = (attach(backbone, saved.adapter), saved.fingerprinted_base()) if saved.adapter else None
    model = LanguageModel(backbone.eval(), saved.tokenizer, runtime, saved.lineage, lora, quantize=saved.quantize)
    if not is_ours:
        from .hf.probe import measure_fast_paths

        model.runner_class = measure_fast_paths(model)
    elif runtime.capabilities.x86_kernels:
        model.runner_class = X86Runner
    return model


@torch.no_grad()
def _half_precision_fault(backbone: Backbone, runtime: Runtime, tokenizer: Tokenizer) -> Proof | None:
    """Run a few tokens. Some families overflow float16, and some use an operator that lacks a half-precision form."""
    ids = runtime.put(torch.tensor([tokenizer.start_of_text + tokenizer.encode("Hello!\nWhat is 1 + 1?")]))
    fault = partial(Proof, "half precision", f"{dtype_name(runtime.dtype)}, this {backbone.config.model_type} model")
    try:
        with runtime.autocast(enabled=backbone.dtype != runtime.dtype):
            hidden = backbone(ids[:, : backbone.config.max_position_embeddings]).hidden
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return fault("raised", describe_error(error))
    return None if hidden.isfinite().all() else fault("wrong", "the model's values are not finite in it")
