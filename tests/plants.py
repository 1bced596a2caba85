"""Plant a fault in one of torch's kernels or in a fast path of Kindling's, as an error, as wrong numbers or as a delay.

    python tests/plants.py lora --from_weight MODEL --data_path chats.json --max_steps 3 --batch_size 1

This runs the command with each plant in turn, with the proof and without it, and compares its losses with those of a
run that has no fast path.
"""

import argparse
import json
import os
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.nn.attention import varlen
from torch.utils._pytree import tree_leaves

import simulated
from kindling.device.kernels import accumulation, attention, cross_entropy, matmul, norm, prefix_attention, rope, swiglu
from kindling.device.kernels.quantized import nf4, tiles
from kindling.device.proof.fast_path import MODE_VARIABLE
from kindling.model import x86_runner
from kindling.trainer import muon
from support import attempt, read_rows, read_run

LOSS_TOLERANCE = {"float32": 1e-3, "float16": 5e-3, "bfloat16": 3e-2}  # Relative to the plain run's loss.


class Plant(NamedTuple):
    path: str  # As the run names it.
    device: str | None  # A simulated one that has the path, or None for the CPU.
    owner: object
    attribute: str
    flags: dict = {}  # What a run needs to reach the path.
    applies: object = lambda *arguments, **options: True
    written: object = lambda result, *arguments, **options: result  # Where the kernel leaves its numbers.


def is_half_product(x, *_):
    return torch.is_autocast_enabled("cpu") or x.dtype in simulated.HALF


def first(result, *arguments, **options):
    return arguments[0]


PLANTS = {
    "half precision": Plant("half precision", "rtx4090", F, "linear", applies=is_half_product),
    "loss scaling": Plant("loss scaling", "t4", torch, "_amp_foreach_non_finite_check_and_unscale_", written=first),
    "attention": Plant("fused attention", "t4", F, "scaled_dot_product_attention"),
    "attention on a CPU": Plant("fused attention", None, F, "scaled_dot_product_attention"),
    "attention on a Mac": Plant("fused attention for inference", "m4", F, "scaled_dot_product_attention"),
    "varlen": Plant("varlen attention", "rtx4090", varlen, "varlen_attn", {"share_prefix": 0}),
    "recomputed": Plant("recomputed attention", "rx6600", attention._RecomputedAttention, "backward"),
    "norm": Plant("the fused norm", "t4", torch, "_fused_rms_norm"),
    "norm's gradient": Plant("the norm's handwritten gradient", None, norm._RMSNormFunction, "backward"),
    "rope": Plant("RoPE's handwritten gradient", None, rope._RotateFunction, "backward"),
    "swiglu": Plant("SwiGLU's handwritten gradient", None, swiglu._SwiGLUFunction, "backward"),
    "loss": Plant("the fused loss", None, cross_entropy._CrossEntropyFunction, "backward"),
    "adamw": Plant("fused AdamW", None, torch, "_fused_adamw_", written=first),
    "lists": Plant("kernels for lists", "t4", torch, "_foreach_mul_", written=first),
    "pinned": Plant("pinned copies", "t4", torch.Tensor, "pin_memory"),
    "muon": Plant("Muon's quick iteration", None, muon, "_inverse_square_root", {"optimizer": "muon"}),
    "in place": Plant(
        "gradients added in place",
        None,
        accumulation.AccumulatingLinear,
        "backward",
        {"accumulation_steps": 2, "lora_rank": 0},
    ),
    "nf4": Plant("bitsandbytes' dequantizer", None, nf4, "dequantize_4bit", {"base_dtype": "nf4"}),
    "to nf4": Plant("bitsandbytes' quantizer", None, nf4, "quantize_4bit", {"base_dtype": "nf4"}),
}
# A LoRA run's loss does not depend on these. They decode, score replies, or serve experts.
OTHER_PLANTS = {
    "graphs": Plant("CUDA graphs", "t4", simulated.Graph, "replay", written=lambda _, graph: graph.calls[-1][-1]),
    "log-probabilities": Plant("fused log-probabilities", None, cross_entropy._LogProbsFunction, "forward"),
    "grouped": Plant("grouped products", "h100", F, "grouped_mm"),
    "strips": Plant("products in strips", None, torch, "bmm", applies=lambda left, _=None, **__: left.stride(0) == 0),
    "one pass": Plant("the one-pass norm", None, torch.Tensor, "rsqrt_", written=lambda result, _: result.flatten()),
    "shared prefix": Plant("attention with a shared prefix", None, prefix_attention, "sliced_matmul"),
    "x86 blocks": Plant("decoding for x86", None, x86_runner, "_run_blocks"),
    "x86 rows": Plant("the product of a few rows for x86", None, matmul, "_run_linear"),
    "8-bit rows": Plant("the 8-bit product", "m1", torch, "_weight_int8pack_mm"),
    "4-bit": Plant("the 4-bit product", "m1", torch, "_weight_int4pack_mm"),
    "4-bit tiles": Plant("quantized products for x86", None, tiles, "_product"),
    "8-bit blocks": Plant("8-bit blocks", None, torch.ops.quantized, "embedding_bag_byte_prepack"),
}


def spoil(tensor):
    """Shift the last dimension, as a kernel does that gets an offset wrong."""
    if isinstance(tensor, torch.Tensor) and tensor.dim():
        tensor.data.copy_(tensor.data.roll(1, -1 if tensor.size(-1) > 1 else 0))


@contextmanager
def planted(plant, fault):
    """`fault` is "error", "wrong" or "slow". The plant's device is simulated meanwhile."""
    owner = nf4.bitsandbytes() if plant.owner is nf4 else plant.owner
    with ExitStack() as stack:
        if plant.device:
            stack.enter_context(simulated.simulate(plant.device))
        if plant.path == "recomputed attention":  # It takes a trial to find that a device needs this path.
            stack.enter_context(patch.object(attention, "_fused_or_recomputed", attention.RECOMPUTED_ATTENTION))
        kernel = getattr(owner, plant.attribute)

        def faulty(*arguments, **options):
            if not plant.applies(*arguments, **options):
                return kernel(*arguments, **options)
            if fault == "error":
                raise RuntimeError("a planted error")
            result = kernel(*arguments, **options)
            if fault == "slow":
                time.sleep(0.2)
            else:
                for tensor in tree_leaves(plant.written(result, *arguments, **options)):
                    spoil(tensor)
            return result

        is_static = isinstance(vars(owner).get(plant.attribute), staticmethod)
        with patch.object(owner, plant.attribute, staticmethod(faulty) if is_static else faulty):
            yield


class Run(NamedTuple):
    losses: list | None  # None if the run did not finish.
    dtype: str | None
    said: str

    def difference_from(self, plain):
        return max(abs(one - other) / other for one, other in zip(self.losses, plain.losses, strict=True))

    def follows(self, plain):
        return bool(self.losses) and self.difference_from(plain) <= LOSS_TOLERANCE[self.dtype]


def train(command, mode, **flags):
    """Train in a folder of its own, which has no stored proofs."""
    with tempfile.TemporaryDirectory() as root, patch.dict(os.environ, {MODE_VARIABLE: mode}):
        flags |= {"save_dir": root, "save_weight": "run", "log_interval": 1, "val_fraction": 0, "device": "cpu"}
        try:
            outcome = attempt(command, **flags)
        except (RuntimeError, IndexError, ValueError) as error:
            return Run(None, None, repr(error))
        if outcome.status:
            return Run(None, None, outcome.err)
        losses = [row["loss"] for row in read_rows(Path(root, "run/metrics.jsonl"))]
        return Run(losses, read_run(Path(root, "run"))["settings"]["dtype"], outcome.err)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--plants", default=",".join(PLANTS), help="separated by commas")
    own, words = parser.parse_known_args()
    command, plain_runs = " ".join(words), {}
    for name in own.plants.split(","):
        plant = (PLANTS | OTHER_PLANTS)[name]
        if str(plant.flags) not in plain_runs:
            plain_runs[str(plant.flags)] = train(command, "none", **plant.flags)
        plain = plain_runs[str(plant.flags)]
        for fault in ("error", "wrong"):
            row = {"plant": name, "fault": fault, "device": plant.device or "cpu"}
            for mode in ("proved", "all"):
                with planted(plant, fault):
                    run = train(command, mode, **plant.flags)
                row[mode] = {"follows": run.follows(plain), "named": f"without {plant.path} (" in run.said}
                if run.losses:
                    row[mode] |= {"dtype": run.dtype, "difference": float(f"{run.difference_from(plain):.2g}")}
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
