"""Write GGUF files directly, one tensor at a time. llama.cpp's own converter rejects any new tokenizer."""

import logging
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType, GGUFWriter
from numpy.typing import NDArray
from torch import Tensor

from ...base.errors import UserError
from ...base.wording import plural
from ..adapter import Adapter
from ..blocks import Blocks
from ..config import Config
from ..lineage import LATER_FIELDS, LINEAGE_PREFIX
from ..saved_model import SavedModel
from ..weights import EMBEDDING, LM_HEAD, LazyWeights, Weights, cast_checked
from .container import CHUNK, Header
from .family import Family, Fields, layout_of
from .support import family_of, gguf_context
from .tensor_types import NEVER_QUANTIZED, WIDER_TYPES
from .vocabulary import add_vocabulary, name_for_tokenizer

log = logging.getLogger(__name__)

MODEL_KEYS = "architecture name context_length embedding_length block_count feed_forward_length attention.head_count"
ADAPTER_KEYS = "architecture name type type lora.alpha"
KEYS_THAT_QUANTIZING_MOVES = ("file_type", "quantization_version")


def write_model(path: Path, saved: SavedModel, name: str, quant: str, sampling: dict[str, Any]) -> None:
    """Write the weights and tokenizer of a model that has no `gguf_obstacle`. An unmerged adapter is left out."""
    family, fields = family_of(saved.config)
    writer = GGUFWriter(path, family.architecture)
    writer.add_name(name_for_tokenizer(name, saved.tokenizer))
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quant == "f32" else f"MOSTLY_{quant.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    context, _ = gguf_context(saved.config)
    for key, value in (family.to_metadata(fields) | {"context_length": context}).items():
        value_type = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(f"{family.architecture}.{key}", value, value_type)
    add_vocabulary(writer, saved.tokenizer, saved.config.vocab_size, saved.lineage.chats)
    writer.add_sampling_temp(sampling["temperature"])
    writer.add_sampling_top_k(sampling["top_k"])
    writer.add_sampling_top_p(sampling["top_p"])
    writer.add_sampling_min_p(sampling["min_p"])
    writer.add_sampling_penalty_repeat(sampling["repetition_penalty"])
    for field in LATER_FIELDS:
        if value := getattr(saved.lineage, field):
            writer.add_key_value(LINEAGE_PREFIX + field, value, GGUFValueType.get_type(value))
    requested = TensorType[quant.upper()]
    blocks = _model_blocks(family, fields, saved.blocks if requested.name in WIDER_TYPES else {})
    # Whatever has no blocks in a file that has some was not meant to be rounded to 4 bits.
    others = TensorType.Q8_0 if blocks or requested == TensorType.IQ4_NL else requested
    _write(writer, _model_tensors(family, fields, saved.weights), others, blocks)


def write_importance_matrix(path: Path, config: Config, mean_squares: Weights) -> None:
    """Write the mean square of each matrix's inputs, as llama-quantize's --imatrix reads them."""
    family, fields = family_of(config)
    writer = GGUFWriter(path, family.architecture)
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["calibration"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    tensors = {}
    for name, squares in mean_squares.items():
        for target in _gguf_names(family, name):
            layout = layout_of(target, family.layouts(fields))
            tensors[f"{target}.in_sum2"] = layout.store(squares[None])[0] if layout.on_columns else squares
            tensors[f"{target}.counts"] = torch.ones(1)
    _write(writer, tensors, TensorType.F32, {})


def write_adapter(path: Path, adapter: Adapter, config: Config, name: str) -> None:
    """Write a LoRA adapter for llama.cpp's --lora. It is small, so it stays in float32."""
    family, fields = family_of(config)
    layouts = family.layouts(fields)
    writer = GGUFWriter(path, family.architecture)
    writer.add_name(name)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, adapter.alpha)
    tensors: dict[str, Tensor] = {}
    for layer, (a, b) in adapter.matrices.items():
        targets = _gguf_names(family, f"model.{layer}.weight")
        for target, rows in zip(targets, b.chunk(len(targets)), strict=True):
            layout = layout_of(target, layouts)
            pair = (layout.store(a), rows) if layout.on_columns else (a, layout.store(rows))
            tensors[f"{target}.lora_a"], tensors[f"{target}.lora_b"] = pair
    _write(writer, tensors, TensorType.F32, {})


def is_ours(path: Path) -> bool:
    """Return whether Kindling wrote this GGUF file, which the order of its first keys shows.

    llama.cpp's converters, which make the files that are published, write these keys in other orders.
    """
    try:
        keys = (key.partition(".")[2] for key, _ in Header(path).read_keys())
        first_keys = islice((key for key in keys if key not in KEYS_THAT_QUANTIZING_MOVES), len(MODEL_KEYS.split()))
        return " ".join(first_keys) in (MODEL_KEYS, ADAPTER_KEYS)
    except (ValueError, struct.error):
        return False


def _model_tensors(family: Family, fields: Fields, weights: Weights) -> Weights:
    """Return the tensors with GGUF's names and layout. Each is converted when it is asked for."""
    layouts = family.layouts(fields)
    extra_tensors = family.extra_tensors(fields)
    sources = _sources(family, weights)
    if LM_HEAD not in weights and not family.can_tie_head:
        sources["output.weight"] = [EMBEDDING]

    def convert(gguf_name: str) -> Tensor:
        if gguf_name in extra_tensors:
            return extra_tensors[gguf_name]
        if gguf_name.endswith("_exps.weight"):
            return torch.stack([weights[name] for name in sources[gguf_name]])
        (name,) = sources[gguf_name]
        tensor = weights[name]
        if len(parts := family.gguf_names(name)) > 1:
            tensor = tensor.chunk(len(parts))[parts.index(gguf_name)]
        return layout_of(gguf_name, layouts).store(tensor)

    return LazyWeights([*sources, *extra_tensors], convert)


def _model_blocks(family: Family, fields: Fields, blocks: Mapping[str, Blocks]) -> Mapping[str, Blocks]:
    """Return blocks with GGUF's names. Rows of bytes can be reordered, split and stacked just as rows of weights."""
    sources, layouts = _sources(family, blocks), family.layouts(fields)
    rows = _model_tensors(family, fields, LazyWeights(blocks, lambda name: blocks[name].data.flatten(-2)))
    names = [name for name in sources if not layout_of(name, layouts).on_columns]
    return LazyWeights(names, lambda name: Blocks.from_rows(blocks[sources[name][0]].block_type, rows[name]))


def _sources(family: Family, names: Iterable[str]) -> dict[str, list[str]]:
    """Return the weights that each of the file's tensors is made of."""
    sources: dict[str, list[str]] = defaultdict(list)
    for name in names:
        for gguf_name in _gguf_names(family, name):
            sources[gguf_name].append(name)
    return sources


def _gguf_names(family: Family, name: str) -> list[str]:
    if gguf_names := family.gguf_names(name):
        return gguf_names
    raise UserError(f"llama.cpp has no place for the tensor {name}. Export with --format transformers instead.")


def _write(writer: GGUFWriter, tensors: Weights, requested: TensorType, blocks: Mapping[str, Blocks]) -> None:
    """Write the file in two passes, because the header lists every tensor's type and size before any data."""
    types = {}
    fallbacks = 0
    for name, tensor in tensors.items():
        tensor_type = TensorType[blocks[name].block_type] if name in blocks else _tensor_type(name, tensor, requested)
        block_size, _ = gguf.GGML_QUANT_SIZES[tensor_type]
        if tensor.size(-1) % block_size:
            tensor_type = TensorType.F16
            fallbacks += 1
        types[name] = tensor_type
        byte_shape = gguf.quant_shape_to_byte_shape(tensor.shape, tensor_type)
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), int(np.prod(byte_shape)), tensor_type)
    if fallbacks:
        log.warning(
            f"{plural(fallbacks, 'tensor')} will stay f16, "
            "because quantizing needs a row length that is a multiple of 32."
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor_type in types.items():
            data = blocks[name].data.numpy() if name in blocks else _quantize(tensors[name], tensor_type, name)
            writer.write_tensor_data(data)
    finally:
        writer.close()


def _tensor_type(name: str, tensor: Tensor, requested: TensorType) -> TensorType:
    """Return the type to store a tensor in."""
    if tensor.dim() == 1 or re.search(NEVER_QUANTIZED, name):
        return TensorType.F32
    if requested == TensorType.Q4_0 and name in ("token_embd.weight", "output.weight"):
        return TensorType.Q8_0  # An error in the head goes straight into the logits, so it keeps 8 bits.
    return requested


def _quantize(tensor: Tensor, tensor_type: TensorType, name: str) -> NDArray[np.uint8]:
    """Return the tensor's bytes in `tensor_type`. It is converted in chunks, to limit peak memory."""
    rows = tensor.reshape(-1, tensor.size(-1))
    encoded = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, tensor_type), np.uint8)
    chunk_rows = max(1, CHUNK // rows.size(1))
    dtype = torch.float16 if tensor_type == TensorType.F16 else torch.float32
    for start in range(0, len(rows), chunk_rows):
        chunk = cast_checked(rows[start : start + chunk_rows], dtype, name)
        encoded[start : start + chunk_rows] = gguf.quantize(chunk.numpy(), tensor_type).view(np.uint8)
    return encoded
