"""Dequantize what transformers saves of a bitsandbytes model. The bitsandbytes library is not needed for it."""

import json
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...device.precision import DTYPES
from ..weights import LazyWeights, Weights

STATE_MARK = ".quant_state.bitsandbytes__"  # Followed by nf4 or fp4, it names a tensor that holds JSON.
PART_SUFFIXES = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", ".SCB", ".weight_format")
# These families store a matrix as [inputs, outputs], and bitsandbytes quantizes its transpose.
TRANSPOSED_FAMILIES = ("gpt2", "openai-gpt")


def dequantized(stored: Weights, family: str) -> Weights:
    """Return the weights as floats. The modules that were not quantized are passed through."""
    states = {name.partition(STATE_MARK)[0]: name for name in stored if STATE_MARK in name}
    names = [name for name in stored if STATE_MARK not in name and not name.endswith(PART_SUFFIXES)]

    def get_tensor(name: str) -> Tensor:
        row_scales = name.removesuffix("weight") + "SCB"
        if name in states:
            weight = _from_4_bits(stored, name, states[name])
        elif row_scales in stored:  # LLM.int8 (Dettmers et al. 2022) stores each row's largest magnitude.
            weight = stored[name] * (stored[row_scales].float()[:, None] / 127)
        else:
            return stored[name]
        return weight.T.contiguous() if family in TRANSPOSED_FAMILIES and name != "lm_head.weight" else weight

    return LazyWeights(names, get_tensor)


def _from_4_bits(stored: Weights, name: str, state_name: str) -> Tensor:
    """Each 4 bits choose one of 16 values, which is scaled by its block's largest magnitude (Dettmers et al. 2023)."""
    state = json.loads(stored[state_name].numpy().tobytes())
    absmax = stored[f"{name}.absmax"]
    if "nested_offset" in state:  # Double quantization stores the scales in the same way, in 8 bits.
        absmax = stored[f"{name}.nested_quant_map"][absmax.long()]
        absmax = _scale_blocks(absmax, stored[f"{name}.nested_absmax"], state["nested_blocksize"])
        absmax = absmax + state["nested_offset"]
    levels = stored[f"{name}.quant_map"].float()
    pairs = torch.cartesian_prod(levels, levels)  # The two values of each byte. Its high half comes first.
    packed = stored[name].flatten().view(torch.uint8)  # `bnb_4bit_quant_storage` may label the bytes as floats.
    values = pairs.view(torch.int64).flatten().index_select(0, packed.int()).view(torch.float32)
    values = _scale_blocks(values[: math.prod(state["shape"])], absmax, state["blocksize"])
    return values.view(state["shape"]).to(DTYPES[state["dtype"]])


def _scale_blocks(values: Tensor, scales: Tensor, block_size: int) -> Tensor:
    """Multiply each block of `values` by its scale. The last block may be short."""
    padding = -len(values) % block_size
    blocks = (F.pad(values, (0, padding)) if padding else values).view(len(scales), block_size)
    return (blocks * scales[:, None]).flatten()[: len(values)]
