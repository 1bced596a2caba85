"""Run another device's code path on a CPU. This is a simulation: no kernel of that device runs.

Each device's capabilities come from Kindling's own detection, given what torch reports of that hardware. The CPU is
then made to behave like it: it gets stand-ins for the fused kernels that the device has, loses those that the device
lacks, and has the device's known faults. Each stand-in refuses the arguments that the real kernel refuses, and names
the file of torch's source that says which.

    python tests/simulated.py m1 doctor        # any command, on a simulated device
    python tests/simulated.py t4 web_demo.py   # or a script
"""

import os
import runpy
import shutil
import sys
import threading
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten, CPU = torch.ops.aten, torch.device("cpu")
HALF = (torch.bfloat16, torch.float16)
ALL = (torch.float32, *HALF)


class Hardware(NamedTuple):
    kind: str
    fused_attention: tuple = ()  # The types in which torch has a fused training kernel for it.
    properties: dict | None = None
    system: str = "linux"
    hip: str | None = None
    bfloat16_speedup: float = 1
    wrong_long_sums: bool = False  # Whether a product that sums 32,767 terms or more gives garbage.


DEVICES = {
    "m1": Hardware("mps", system="darwin", bfloat16_speedup=0.8, wrong_long_sums=True),
    "m4": Hardware("mps", system="darwin", bfloat16_speedup=1.3),
    "t4": Hardware("cuda", (torch.float32, torch.float16), {"major": 7}),
    "rtx3060-windows": Hardware("cuda", ALL, {"major": 8}, system="win32"),
    "rtx4090": Hardware("cuda", ALL, {"major": 8}),
    "h100": Hardware("cuda", ALL, {"major": 9}),
    "rx6600": Hardware("cuda", (), {"major": 10, "gcnArchName": "gfx1032"}, hip="7.0"),
    "rx7900": Hardware("cuda", ALL, {"major": 11, "gcnArchName": "gfx1100"}, hip="7.0"),
    "a770": Hardware("xpu", (), {"has_fp64": False}),
}


def detected(name):
    """Return what Kindling's detection makes of the hardware."""
    from kindling.device import capabilities

    hardware = DEVICES[name]
    properties = SimpleNamespace(**hardware.properties or {})
    norm_backward = hardware.kind != "mps"
    with (
        patch.object(torch.cuda, "get_device_properties", lambda device: properties),
        patch.object(torch.xpu, "get_device_properties", lambda device: properties),
        patch.object(torch.xpu, "is_bf16_supported", lambda including_emulation: True),
        patch.object(torch.version, "hip", hardware.hip),
        patch.object(torch.backends.cuda, "is_flash_attention_available", lambda: hardware.system != "win32"),
        patch.multiple(
            capabilities,
            sys=SimpleNamespace(platform=hardware.system),
            has_kernel=lambda operator, backend: norm_backward,
            compile_obstacle=lambda device: "a simulated device cannot compile",
        ),
    ):
        return capabilities.detect(torch.device(hardware.kind, 0))


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


# The place of each product's left operand.
PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.mv: 0, aten.addmm: 1, aten.addmm_: 1, aten.baddbmm: 1, aten._grouped_mm: 0}
ATTENTION = (
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
)


def check_fused_adamw(hardware, weights, gradients, averages, squares, _, steps, **options):
    """cuda/FusedAdamWKernel.cu and ForeachUtils.h"""
    require(
        not hardware.properties or hardware.properties.get("has_fp64", True), "Required aspect fp64 is not supported"
    )
    for weight, *others in zip(weights, gradients, averages, squares, strict=True):
        layouts = {
            (x.dtype, x.shape, tuple(s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1))
            for x in (weight, *others)
        }
        require(len(layouts) == 1, "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")


def check_grouped_product(hardware, left, right, *rest, **options):
    """GroupedMMUtils.h. A CPU checks the strides too, but only if the operands reach it as they are."""
    for matrix in (left, right):
        require(matrix.data_ptr() % 16 == 0, "expected data_ptr to be aligned to 16 bytes")
        smaller, larger = sorted(matrix.stride()[-2:])
        require(smaller == 1 and larger * matrix.itemsize % 16 == 0, "strides should be multiple of 16 bytes")


def check_int8_product(hardware, x, codes, scales):
    """mps/operations/Quantized.mm. cuda/int8mm.cu checks less, but reads `x` as if it were contiguous."""
    require(x.dim() == 2 and x.is_contiguous() and codes.is_contiguous(), "expect A and B to be contiguous and 2D")
    require(codes.dtype == torch.int8 and scales.shape == codes.shape[:1], "expect an int8 B, and a scale for each row")
    require(hardware.kind != "mps" or codes.size(0) % 32 == codes.size(1) % 32 == 0, "N and K must be multiples of 32")


def int4_order(inputs):
    """Like CUDA's, it mixes the codes of eight outputs. It is no real device's order, since none is documented."""
    return torch.randperm(8 * inputs, generator=torch.Generator().manual_seed(0))


def pack_int4(pairs, tiles):
    """cuda/int4mm.cu and mps/operations/Quantized.mm"""
    require(pairs.dim() == 2 and pairs.dtype == torch.uint8, "expect weight to be a 2D tensor of kByte")
    require(tiles in (2, 4, 8) and pairs.size(1) % (8 * tiles) == 0, "k must be a multiple of innerKTiles * 16")
    codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).view(len(pairs) // 8, -1)[:, int4_order(2 * pairs.size(1))]
    return (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32).view(len(codes), -1, 32, tiles // 2)


def int4_product(hardware, x, packed, group, table):
    outputs, inputs = 8 * len(packed), x.size(1)
    require(all(each.is_contiguous() for each in (x, packed, table)), "expect contiguous operands")
    require(table.shape == (inputs // group, outputs, 2) and table.dtype == x.dtype, "expect scales and zeros like A")
    if hardware.kind != "mps":
        require(x.dtype == torch.bfloat16 and hardware.properties.get("major", 0) in (8, 9), "needs bfloat16 and sm80")
    pairs = packed.flatten(1).view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)[:, int4_order(inputs).argsort()]
    scales, zeros = table.float().permute(2, 1, 0)[..., None]
    weight = (codes.view(outputs, -1, group) - 8.0) * scales + zeros
    return (x.float() @ weight.flatten(1).T).to(x.dtype)


def check_layer_norm(hardware, x, shape, weight, bias, eps):
    """cuda/layer_norm_kernel.cu. A CPU also takes half-precision inputs with float32 weights."""
    require(all(each is None or each.dtype == x.dtype for each in (weight, bias)), f"expected scalar type {x.dtype}")


def check_padding(hardware, x, sizes, value=0):
    """mps/operations/Pad.mm"""
    if hardware.kind == "mps" and len(sizes) > 6:
        warnings.warn("MPS: The constant padding of more than 3 dimensions is not supported natively.", stacklevel=1)


CHECKS = {
    aten._fused_adamw_: check_fused_adamw,
    aten._grouped_mm: check_grouped_product,
    aten._weight_int8pack_mm: check_int8_product,
    aten.native_layer_norm: check_layer_norm,
    aten.constant_pad_nd: check_padding,
}
# A GPU's autocast computes these in float32, and a CPU's leaves them alone (autocast_mode.h).
FLOAT32_UNDER_AUTOCAST = (
    "exp expm1 log log1p reciprocal rsqrt pow.Tensor_Scalar pow.Tensor_Tensor softplus layer_norm group_norm "
    "logsumexp softmax.int log_softmax.int cumsum sum sum.dim_IntList"
).split()


def in_float32(name, *arguments, **options):
    packet, _, overload = name.partition(".")
    with torch.amp.autocast("cpu", enabled=False):
        if not any(isinstance(each, torch.dtype) for each in (*arguments, *options.values())):
            arguments = tree_map_only(torch.Tensor, widened, arguments)
        return getattr(getattr(aten, packet), overload or "default")(*arguments, **options)


def widened(x):
    return x.float() if x.dtype in HALF else x


class Arithmetic(TorchDispatchMode):
    """Half-precision products sum in float32 and round once, as on a GPU; a CPU would emulate them very slowly.

    It also has the device's faults. It needs nothing of Kindling, so it can be put under any version.
    """

    def __init__(self, name):
        super().__init__()
        self.hardware = DEVICES[name]
        self.wrong_long_sums = DEVICES[name].wrong_long_sums
        self.head_major = DEVICES[name].kind == "mps"  # The layout in which its attention kernel writes.
        self.refused_dtypes = [torch.bfloat16] if name == "rx6600" else []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options, packet = options or {}, operator.overloadpacket
        if packet in CHECKS:
            CHECKS[packet](self.hardware, *arguments, **options)
        if packet is aten._weight_int8pack_mm and self.hardware.kind == "cuda":
            x, codes, scales = arguments
            return x.float() @ codes.float().T * scales.float()  # CUDA's result is float32, whatever it is given.
        if packet not in PRODUCTS and packet not in ATTENTION:
            return operator(*arguments, **options)
        left = arguments[PRODUCTS.get(packet, 0)]
        if left.dtype in self.refused_dtypes:
            raise RuntimeError(f"the simulated device cannot multiply in {left.dtype}")
        if left.dtype in HALF:
            operands = [x for x in arguments[:5] if isinstance(x, torch.Tensor) and x.is_floating_point()]
            require({x.dtype for x in operands} == {left.dtype}, f"{operator} was given mixed types")
            wide_arguments, wide_options = tree_map_only(torch.Tensor, widened, (arguments, options))
            result = operator(*wide_arguments, **wide_options)
            if packet is aten.addmm_:
                result = arguments[0].copy_(result)
            elif packet is ATTENTION[0]:
                result = result[0].to(left.dtype), result[1]
            else:
                result = tree_map_only(torch.Tensor, lambda x: x.to(left.dtype), result)
        else:
            result = operator(*arguments, **options)
        if self.head_major and packet is ATTENTION[0]:
            result = result[0].contiguous(), result[1]
        if self.wrong_long_sums and packet in PRODUCTS and left.size(-1) >= 32767:
            result.copy_(result.flip(-1))
        return result


def fused_rms_norm(x, shape, weight, eps):
    """cuda/layer_norm_kernel.cu and mps/operations/RMSNorm.mm"""
    require(x.dtype == weight.dtype, "the fused norm takes one type")
    require(x.shape[-1:] == weight.shape == tuple(shape), "Expected weight to be of same shape as normalized_shape")
    require(x.is_contiguous() and weight.is_contiguous(), "the fused norm reads its input as if it were contiguous")
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x * scale * weight).to(x.dtype), scale


def fused_rms_norm_backward(upstream, x, shape, scale, weight, wanted):
    unit, scaled = x * scale, upstream.float() * weight
    grad_x = (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * scale
    return grad_x.to(x.dtype), (upstream * unit).flatten(0, -2).sum(0).to(weight.dtype)


def varlen_sequences(query, key, value, offsets, max_length, is_causal):
    """Return each sequence's slice, after the checks in transformers/cuda/flash_attn/flash_api.cpp."""
    require(query.dtype in HALF, "FlashAttention only support fp16 and bf16 data type")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    require(all(x.stride(-1) == 1 for x in (query, key, value)), "Input tensor must have contiguous last dimension")
    require(query.size(-1) <= 256, "FlashAttention only supports head dimension at most 256")
    require(query.size(-1) % 8 == 0, "query, key, value, and out_ must have a head_size that is a multiple of 8")
    require(query.size(1) % key.size(1) == 0, "Number of heads in key/value must divide number of heads in query")
    require(key.shape == value.shape and key.size(-1) == query.size(-1), "k and v must have the shape of q's heads")
    require(offsets.dtype == torch.int32 and offsets.is_contiguous(), "cu_seqlens must be contiguous int32")
    # The kernel does not check these, and would give wrong numbers.
    assert (is_causal, int(offsets[-1])) == (True, len(query))
    assert int(offsets.diff().max()) <= max_length
    return [slice(start, end) for start, end in pairwise(offsets.tolist())]


def by_head(part, *tensors):
    return [x[part].float().transpose(0, 1)[None] for x in tensors]


def flash_forward(query, key, value, offsets, _, max_length, __, dropout, is_causal, debug, scale=None, **window):
    output, sums = torch.empty_like(query), torch.empty(query.size(1), len(query))
    for part in varlen_sequences(query, key, value, offsets, max_length, is_causal):
        mixed, log_sums = ATTENTION[0](*by_head(part, query, key, value), 0, True, scale=scale)
        output[part], sums[:, part] = mixed[0].transpose(0, 1), log_sums[0]
    return output, sums, *(torch.empty(0) for _ in range(3))


def flash_backward(
    upstream, query, key, value, output, sums, offsets, _, max_length, __, dropout, is_causal, *rest, **more
):
    gradients = [torch.empty_like(x) for x in (query, key, value)]
    for part in varlen_sequences(query, key, value, offsets, max_length, is_causal):
        inputs = by_head(part, upstream, query, key, value, output)
        found = ATTENTION[1](*inputs, sums[None, :, part], 0, True, scale=more["scale"])
        for gradient, own in zip(gradients, found, strict=True):
            gradient[part] = own[0].transpose(0, 1)
    return tuple(gradients)


def has_fused_kernel(hardware, device, query, key, value, mask):
    """Choose as transformers/cuda/sdp_utils.cpp does. Where no fused kernel applies, torch runs the equation."""
    if hardware.kind == "mps":
        return not (torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value)))
    head_dim = query.size(-1)
    if any(x.stride(-1) != 1 for x in (query, key, value)) or head_dim != value.size(-1):
        return False
    if device.varlen_attention and query.dtype in HALF and mask is None and head_dim <= 256:
        return True
    uses_tensor_cores = query.dtype in HALF or hardware.hip or (hardware.properties or {}).get("major", 0) >= 8
    is_aligned = not uses_tensor_cores or head_dim * query.itemsize % 16 == 0
    fits = is_aligned and key.size(1) == query.size(1) and not (hardware.hip and head_dim > 256)
    takes_heads = fits or (hardware.kind == "xpu" and is_aligned)
    if not (query.dtype in hardware.fused_attention and takes_heads):
        return False
    require(mask is None or mask.dtype in (torch.bool, query.dtype), "invalid dtype for bias - should match query's")
    return True


def attention_of(hardware, device, sdpa=F.scaled_dot_product_attention):
    """Return SDPA as it dispatches there: to the math kernel, which keeps its scores, unless a fused one applies."""

    def attention(query, key, value, attn_mask=None, *rest, **options):
        require(attn_mask is None or not options.get("is_causal"), "attn_mask should not be set when is_causal=True")
        if torch.is_autocast_enabled("cpu"):
            dtype, inputs = torch.get_autocast_dtype("cpu"), (query, key, value, attn_mask)
            query, key, value, attn_mask = (x if x is None or x.dtype == torch.bool else x.to(dtype) for x in inputs)
        is_fused = has_fused_kernel(hardware, device, query, key, value, attn_mask)
        with nullcontext() if is_fused else sdpa_kernel(SDPBackend.MATH):
            result = sdpa(query, key, value, attn_mask, *rest, **options)
        return result.flip(-1) if hardware.wrong_long_sums and key.size(2) >= 32767 else result

    return attention


def pin_memory(tensor):
    """Memory.cpp copies into a tensor of the same strides, which raises if a stride is 0."""
    with torch.utils._python_dispatch._disable_current_modes():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)


def unless_mapped(function, place=0):
    """Windows refuses to delete or replace a file that is memory-mapped. Linux lists those files."""

    def guarded(*arguments, **options):
        path = Path(arguments[place]).absolute()
        mapped = Path("/proc/self/maps").read_text(errors="replace") if sys.platform == "linux" else ""
        if f" {path}/" in mapped or f" {path}\n" in mapped:
            raise PermissionError(13, "The process cannot access the file, which is mapped", str(path))
        return function(*arguments, **options)

    return guarded


def slowdown_on(hardware, measure):
    """A stand-in's time says nothing of the device's. It counts only where a test has planted a long delay."""

    def slowdown(trial, seconds):
        if seconds > 0.05 and (measured := measure(trial, seconds)) > 5:
            return measured
        return 1 / hardware.bfloat16_speedup if trial.path.name == "half precision" else 1

    return slowdown


class Stream:
    def __init__(self, device):
        pass


class Graph(TorchDispatchMode):
    """A CUDA graph: it replays the operators that it saw on the very tensors that they had, and runs no Python."""

    captures = 0

    def __init__(self):
        super().__init__()
        self.calls = []
        Graph.captures += 1

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        reads = operator.overloadpacket in (aten._local_scalar_dense, aten.nonzero)
        require(not reads, "operation not permitted when stream is capturing")
        result = operator(*arguments, **options or {})
        if not operator.is_view and operator is not aten._unsafe_view.default:
            self.calls.append((operator, arguments, options or {}, result))
        return result

    def pool(self):
        return None

    def replay(self):
        for operator, arguments, options, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*arguments, **options)), strict=True):
                if old is not new:
                    with torch.utils._python_dispatch._disable_current_modes():
                        old.copy_(new)


@contextmanager
def simulate(name, **changes):
    """Make the CPU act as this device. Yields a record of the calls that cap and free its memory."""
    from kindling.device import capabilities, installation, runtime
    from kindling.device.proof import fast_path, ledger, trial

    hardware, device = DEVICES[name], replace(detected(name), **changes)
    memory = SimpleNamespace(caps=[], emptied=0)

    def empty_cache():
        memory.emptied += 1

    with ExitStack() as stack:
        kernels = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        kernels.impl("_fused_rms_norm", fused_rms_norm, "CPU")
        kernels.impl("_convert_weight_to_int4pack", pack_int4, "CPU")
        kernels.impl("_weight_int4pack_mm", partial(int4_product, hardware), "CPU")
        if device.fused_norm_backward:
            kernels.impl("_fused_rms_norm_backward", fused_rms_norm_backward, "CPU")
        if device.varlen_attention:
            kernels.impl("_flash_attention_forward", flash_forward, "CPU")
            kernels.impl("_flash_attention_backward", flash_backward, "CPU")
        for operator in FLOAT32_UNDER_AUTOCAST:
            kernels.impl(operator, partial(in_float32, operator), "AutocastCPU")
        if hardware.system == "win32":
            stack.enter_context(patch.object(shutil, "rmtree", unless_mapped(shutil.rmtree)))
            stack.enter_context(patch.object(Path, "unlink", unless_mapped(Path.unlink)))
            stack.enter_context(patch.object(Path, "replace", unless_mapped(Path.replace, place=1)))
        for module in (installation, runtime, ledger):
            stack.enter_context(patch.object(module, "device_name", lambda device: f"simulated {name}"))
        for change in (
            patch.dict(fast_path._is_on, clear=True),
            patch.dict(fast_path._ledgers, clear=True),
            patch.object(trial.Trial, "_slowdown", slowdown_on(hardware, trial.Trial._slowdown)),
            patch.dict(capabilities.KNOWN, {CPU: device}),
            patch.object(F, "scaled_dot_product_attention", attention_of(hardware, device)),
            patch.object(torch.Tensor, "pin_memory", pin_memory),
            patch.multiple(
                torch.cuda, CUDAGraph=Graph, Stream=Stream, stream=nullcontext, graph=lambda graph, **_: graph
            ),
            patch.multiple(
                torch.cpu, set_per_process_memory_fraction=memory.caps.append, empty_cache=empty_cache, create=True
            ),
        ):
            stack.enter_context(change)
        stack.enter_context(Arithmetic(name))
        yield memory


if __name__ == "__main__":
    from kindling.app.cli import main

    print(f"Simulating {sys.argv[1]} on a CPU.", file=sys.stderr)
    os.environ["KINDLING_DEVICE"] = "cpu"
    name, start_thread = sys.argv[1], threading.Thread._bootstrap_inner

    def start_simulated(thread):
        with Arithmetic(name):  # Each thread has its own dispatch modes, and servers compute in several.
            start_thread(thread)

    with simulate(name), patch.object(threading.Thread, "_bootstrap_inner", start_simulated):
        if sys.argv[2].endswith(".py"):
            sys.argv = sys.argv[2:]
            runpy.run_path(sys.argv[0], run_name="__main__")
        else:
            main(sys.argv[2:])
