"""Undo what mlx-lm's `sanitize` does to a checkpoint: it renames, splits, stacks, transposes and shifts tensors.

A change that is not undone here leaves a name or a shape that the model does not expect, so the folder is refused.
Only a shifted norm would pass unnoticed.
"""

import re
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from ..weights import LazyWeights, Weights

WRAPPER_PREFIXES = {r"^language_model\.model\.": "model.language_model.", r"^language_model\.lm_head": "lm_head"}
# By family: a pattern in mlx-lm's name, and what transformers has in its place.
RENAMES: dict[str, dict[str, str]] = {
    "qwen3_5": WRAPPER_PREFIXES,
    "qwen3_5_moe": WRAPPER_PREFIXES,
    "gemma4": WRAPPER_PREFIXES,
    "granitemoehybrid": {r"\.mlp\.down_proj": ".shared_mlp.output_linear", r"\.mlp\.": ".shared_mlp."},
    "mixtral": {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    "lfm2_moe": {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    "gpt2": {r"^model\.": "transformer."},
    "gpt_neox": {r"^model\.embed_out": "embed_out", r"^model\.h\.": "gpt_neox.layers.", r"^model\.": "gpt_neox."},
}
# These families multiply by 1 + weight in some norms, and mlx-lm stores that sum.
SHIFTED_NORM_FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
SHIFTED_NORM = re.compile(r"(input_layernorm|post_attention_layernorm|model\.norm|[qk]_norm)\.weight$")
CONVOLUTION = re.compile(r"\.(conv|conv1d)\.weight$")  # MLX has [outputs, kernel, inputs].
GPT_2_MATRIX = re.compile(r"\.c_(attn|proj|fc)\.weight$")
STACKED_EXPERTS = ".switch_mlp."
GATE, UP, FUSED = (f".shared_mlp.{name}" for name in ("gate_proj", "up_proj", "input_linear"))  # Granite 4's MLP.


def transformers_name(name: str, family: str) -> str:
    """Return transformers' name for one of mlx-lm's tensors or layers."""
    for pattern, replacement in RENAMES.get(family, {}).items():
        name = re.sub(pattern, replacement, name)
    return name


def restore(stored: Weights, family: str) -> Weights:
    """Return the weights with the names, shapes and values that transformers stores."""
    mlx_names = {transformers_name(name, family): name for name in stored}

    def read(name: str) -> Tensor:
        tensor = stored[mlx_names[name]]
        if CONVOLUTION.search(name) and tensor.dim() == 3:
            return tensor.mT.contiguous()
        if family == "gpt2" and GPT_2_MATRIX.search(name):
            return tensor.T.contiguous()
        if family in SHIFTED_NORM_FAMILIES and SHIFTED_NORM.search(name):
            return tensor - 1
        return tensor

    read_stack = lru_cache(maxsize=3)(read)  # Experts are read in turn, so each projection's latest stack is kept.

    def read_expert(name: str, index: int) -> Tensor:
        return read_stack(name)[index].clone()

    def read_fused(gate_name: str) -> Tensor:
        return torch.cat([read(gate_name), read(gate_name.replace(GATE, UP))])

    readers: dict[str, Callable[[], Tensor]] = {}
    for name in mlx_names:
        if STACKED_EXPERTS in name:
            for index in range(len(read(name))):
                readers[name.replace(STACKED_EXPERTS, f".experts.{index}.")] = partial(read_expert, name, index)
        elif GATE in name and name.replace(GATE, UP) in mlx_names:
            readers[name.replace(GATE, FUSED)] = partial(read_fused, name)
        elif UP not in name:
            readers[name] = partial(read, name)
    return LazyWeights(readers, lambda name: readers[name]())
