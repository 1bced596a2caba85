"""Read folders that bitsandbytes or mlx-lm quantized, as if they were plain ones.

Each tensor is dequantized when it is asked for. The rest of Kindling sees floats, under transformers' names.
"""

from pathlib import Path
from typing import Any

from torch import Tensor

from ...base.errors import UserError
from ...base.files import read_json
from ..weights import LazyWeights, Weights, open_tensors, read_weights
from . import bnb, mlx, mlx_layout

QUANTIZATION_FIELDS = ("quantization", "quantization_config", "_pre_quantization_dtype")
METHOD_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "fp8": "FP8", "fbgemm_fp8": "FP8", "hqq": "HQQ", "mxfp4": "MXFP4"}


def plain_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return config.json's fields without those of quantization. Raise `UserError` for a method that is not read."""
    _method(fields)
    plain = {name: value for name, value in fields.items() if name not in QUANTIZATION_FIELDS}
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = plain_fields(plain["text_config"])
    return plain


def read_plain_weights(folder: Path) -> Weights:
    """Open the folder's weights, quantized or not."""
    fields = read_json(folder / "config.json")
    stored = read_weights(folder)
    family = str(fields.get("model_type"))
    method = _method(fields)
    if method == "bitsandbytes":
        return _reporting_damage(bnb.dequantized(stored, family), folder)
    if method == "mlx":
        stored = _reporting_damage(mlx.dequantized(stored, _settings(fields)), folder)
    if method == "mlx" or _written_by_mlx(folder):
        return mlx_layout.restore(stored, family)
    return stored


def _reporting_damage(weights: Weights, folder: Path) -> Weights:
    def get_tensor(name: str) -> Tensor:
        try:
            return weights[name]
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise UserError(
                f"{folder}: the quantized tensor {name} is incomplete or damaged ({error}). Copy or download it again."
            ) from None

    return LazyWeights(weights, get_tensor)


def _settings(fields: dict[str, Any]) -> Any:
    return fields.get("quantization") or fields.get("quantization_config")


def _method(fields: dict[str, Any]) -> str | None:
    """Return "bitsandbytes" or "mlx", or None if the model is not quantized."""
    settings = _settings(fields)
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise UserError(f"quantization_config is {settings!r}, and not an object. Copy or download it again.")
    method = settings.get("quant_method")
    if method == "bitsandbytes" or (not method and (settings.get("load_in_4bit") or settings.get("load_in_8bit"))):
        return "bitsandbytes"
    # mlx-lm names no method, though it keeps the name of one that it converted from.
    if {"bits", "group_size"} <= settings.keys() and (not method or fields.get("quantization")):
        mlx.check_settings(settings)
        return "mlx"
    named = METHOD_NAMES.get(str(method), repr(method)) if method else "an unnamed method"
    raise UserError(
        f"quantization_config says that the weights are quantized with {named}, which Kindling does not read. "
        "Use the model that this one was made from, or its bitsandbytes, MLX or GGUF version. "
        "For an adapter, give that as --load_from and the adapter as --lora_weight."
    )


def _written_by_mlx(folder: Path) -> bool:
    shard = min(folder.glob("model*.safetensors"), default=None)
    return shard is not None and (open_tensors(shard).metadata() or {}).get("format") == "mlx"
