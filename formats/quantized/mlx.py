"""Dequantize what mlx-lm saves. A layer's `weight` is a stream of bits, and each group of its values has a scale."""

from typing import Any

import torch
from torch import Tensor

from ...base.errors import UserError
from ..weights import LazyWeights, Weights

# The bit widths of each mode. An affine value is an integer, and the others are small floats.
MODE_BITS = {"affine": (2, 3, 4, 5, 6, 8), "mxfp4": (4,), "nvfp4": (4,), "mxfp8": (8,)}
FLOAT4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # E2M1. The fourth bit is the sign.


def check_settings(settings: dict[str, Any]) -> None:
    """Raise `UserError` unless the model's quantization, and that of each layer with its own, can be read."""
    for layer in (settings, *(value for value in settings.values() if isinstance(value, dict))):
        mode = str(layer.get("mode", "affine"))
        if layer.get("global_scale"):
            mode += " with a global scale"
        bits = layer.get("bits") or settings["bits"]
        if bits not in MODE_BITS.get(mode, ()):
            raise UserError(
                f"MLX's quantization mode {mode} at {bits} bits is not one that Kindling reads. "
                "Make a plain folder with: mlx_lm.convert --dequantize"
            )


def dequantized(stored: Weights, settings: dict[str, Any]) -> Weights:
    """Return the weights as floats, under mlx-lm's names. A layer that has no scales is passed through."""
    layers = {name.removesuffix(".scales") for name in stored if name.endswith(".scales")}
    parts = {f"{layer}.{part}" for layer in layers for part in ("scales", "biases")}

    def get_tensor(name: str) -> Tensor:
        layer, _, part = name.rpartition(".")
        if part != "weight" or layer not in layers:
            return stored[name]
        own = settings[layer] if isinstance(settings.get(layer), dict) else settings
        return _dequantize(stored, layer, own.get("mode", "affine"), own.get("bits") or settings["bits"])

    return LazyWeights([name for name in stored if name not in parts], get_tensor)


def _dequantize(stored: Weights, layer: str, mode: str, bits: int) -> Tensor:
    scales = stored[f"{layer}.scales"].unsqueeze(-1)  # [..., outputs, groups, 1]
    codes = _unpack(stored[f"{layer}.weight"], bits).view(*scales.shape[:-1], -1)
    if mode == "affine":
        biases = stored[f"{layer}.biases"].unsqueeze(-1)
        return codes.float().mul_(scales).add_(biases).flatten(-2).to(scales.dtype)
    if mode == "mxfp8":
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        magnitudes = torch.tensor(FLOAT4_MAGNITUDES)
        values = torch.cat([magnitudes, -magnitudes])[codes.int()]
    factors = scales.view(torch.float8_e4m3fn).float() if mode == "nvfp4" else torch.exp2(scales.float() - 127)
    return values.mul_(factors).flatten(-2).bfloat16()  # These few bits fit exactly.


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Return the flat stream's values, one in each byte. The lowest bits come first."""
    stream = words.flatten().view(torch.uint8)
    if bits == 8:
        return stream
    runs = stream.view(-1, bits)  # Every run of that many bytes holds 8 values.
    values = []
    for start in range(0, 8 * bits, bits):
        byte, shift = divmod(start, 8)
        value = runs[:, byte] >> shift
        if shift + bits > 8:
            value |= runs[:, byte + 1] << (8 - shift)
        values.append(value & (1 << bits) - 1)
    return torch.stack(values, dim=1)
