"""Choose each matrix's type in a 4-bit file, which is no larger than llama-quantize's.

llama-quantize gives the head 6.5 or 8.5 bits. Calibration lets it do with 5.5, and what that saves goes to the matrices
whose errors cost most. More than half of the blocks' weights always keep the type that was asked for.
"""

import re
from collections import Counter
from math import prod

from ..blocks import BLOCK_SIZE, block_bytes
from ..config import Config
from .family import layout_of
from .support import family_of

# Besides vectors, llama.cpp needs these in float32: routers, convolutions, and vectors that are stored as matrices.
NEVER_QUANTIZED = r"\.(ffn_gate_inp|ssm_conv1d|shortconv\.conv|ssm_norm|ssm_a|ssm_d)\b"
# Q5_0 would have to be expanded for torch's products, so a Q4_0 file widens fewer matrices, and further.
WIDER_TYPES = {"Q4_0": ("Q8_0",), "IQ4_NL": ("Q5_0", "Q8_0")}
HEAD_TYPE = "Q5_0"
Q6_K_BYTES = 210 / 256  # For each weight. It needs rows of a multiple of 256.
# By what a bit more gains for each weight. The rest come last, and of one kind the later blocks come first.
MOST_SENSITIVE = ("attn_v", "attn_k", "ffn_down", "ffn_up", "ffn_gate", "attn_output")


def choose_types(config: Config, requested: str) -> dict[str, str]:
    """Return the type of each weight that can be stored as blocks. The writer gives a wider one to any other."""
    family, fields = family_of(config)
    layouts, head, shapes = family.layouts(fields), config.structure.head_name, config.shapes()
    tensor_of = {}  # The experts of one layer are one tensor in the file.
    sizes: Counter[str] = Counter()
    for name, shape in shapes.items():
        tensor = next(iter(family.gguf_names(name)), "")
        is_special = re.search(NEVER_QUANTIZED, tensor) or layout_of(tensor, layouts).on_columns
        if len(shape) > 1 and shape[-1] % BLOCK_SIZE == 0 and not is_special:
            tensor_of[name] = tensor
            sizes[tensor] += prod(shape)

    types, spare = dict.fromkeys(sizes, requested), 0.0
    if head in tensor_of:
        usual = _bytes("Q8_0") if shapes[head][-1] % 256 else Q6_K_BYTES
        types[tensor_of[head]], spare = HEAD_TYPE, (usual - _bytes(HEAD_TYPE)) * sizes[tensor_of[head]]
    in_blocks = sorted((tensor for tensor in reversed(sizes) if tensor.startswith("blk.")), key=_sensitivity_rank)
    may_widen = sum(sizes[tensor] for tensor in in_blocks) / 2
    for wider in WIDER_TYPES[requested]:
        for tensor in in_blocks:
            cost = (_bytes(wider) - _bytes(types[tensor])) * sizes[tensor]
            widened = sizes[tensor] if types[tensor] == requested else 0
            if cost <= spare and widened < may_widen:
                types[tensor], spare, may_widen = wider, spare - cost, may_widen - widened
    return {name: types[tensor] for name, tensor in tensor_of.items()}


def _bytes(block_type: str) -> float:
    return block_bytes(block_type) / BLOCK_SIZE


def _sensitivity_rank(tensor: str) -> int:
    kind = tensor.split(".")[2]
    return MOST_SENSITIVE.index(kind) if kind in MOST_SENSITIVE else len(MOST_SENSITIVE)
