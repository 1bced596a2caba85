import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from families import SIZES, perturbed
from kindling.formats.lookup import open_model
from kindling.model import load
from support import ROOT, kindling, logits, random_ids, refusal, spawn, tokenizer

MLX_SAMPLES = [
    "llama",
    "qwen3_moe",
    "qwen3.5",
    "lfm2",
    "granite4",
    "llama-adapter",
    "qwen3.5-adapter",
    "granite4-adapter",
]
BITSANDBYTES = {
    "nf4": {"bnb_4bit_quant_type": "nf4"},
    "fp4, kept as floats": {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "float32"},
    "double, with skipped modules": {
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "llm_int8_skip_modules": ["model.layers.0.mlp"],
    },
    "8 bits": {"load_in_4bit": False, "load_in_8bit": True},
}


@pytest.fixture
def mlx(tmp_path):
    """The folders that tests/make_mlx_samples.py had mlx-lm write."""
    shutil.copytree(ROOT / "tests/stored/mlx", tmp_path / "mlx")
    for config in tmp_path.glob("mlx/*/config.json"):
        tokenizer().save(config.parent)
    return tmp_path / "mlx"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_plain(model_type, folder):
    """Each row is a whole number of blocks, because bitsandbytes' CPU code dequantizes any other row wrongly."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | {"intermediate_size": 128})
    model = perturbed(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder)
    return model


def save_bitsandbytes(source, folder, **options):
    """Have transformers write the folder. Return the model as bitsandbytes itself dequantizes it."""
    config = transformers.BitsAndBytesConfig(**{"load_in_4bit": True} | options)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder, max_shard_size="100KB")
    tokenizer().save(folder)
    return model.dequantize(torch.float32).requires_grad_(False)


@pytest.mark.parametrize(("family", "kind"), [*(("qwen2", kind) for kind in BITSANDBYTES), ("gpt2", "nf4")])
def test_a_bitsandbytes_folder_gives_the_logits_of_its_dequantized_model(family, kind, tmp_path):
    plain, ids = save_plain(family, tmp_path / "plain"), random_ids()
    expected = save_bitsandbytes("plain", tmp_path / "small", **BITSANDBYTES[kind])(ids).logits
    assert (logits(load("small"), ids) - expected).abs().max() < 1e-3
    assert (plain(ids).logits - expected).abs().max() > 1e-2


@pytest.mark.parametrize("sample", MLX_SAMPLES)
def test_what_mlx_lm_wrote_gives_its_logits(sample, mlx):
    expected = load_file(mlx / sample / "logits.safetensors")["logits"]
    assert (logits(load(mlx / sample), random_ids(rows=1))[0, -1] - expected).abs().max() < 2e-3
    if sample.endswith("-adapter"):
        base = load_file(mlx / sample.removesuffix("-adapter") / "logits.safetensors")["logits"]
        assert (base - expected).abs().max() > 0.1


@pytest.mark.parametrize("command", ["sft", "lora"])
def test_a_model_tuned_from_a_quantized_base_is_a_plain_one(command, mlx, files, tmp_path):
    name = {"sft": "save_weight", "lora": "lora_name"}[command]
    kindling(command, from_weight=mlx / "llama", data_path=files / "chats.jsonl", max_steps=2, **{name: "tuned"})
    kindling("export", load_from="tuned", output="merged")
    for config in [*tmp_path.glob("out/tuned/config.json"), tmp_path / "merged/config.json"]:
        assert "quant" not in config.read_text()
    stock, ids = transformers.AutoModelForCausalLM.from_pretrained("merged"), random_ids()
    assert (logits(load("tuned"), ids) - stock(ids).logits).abs().max() < 1e-3


def test_a_peft_adapter_that_names_a_4_bit_base_loads(tmp_path):
    from peft import LoraConfig, get_peft_model

    save_plain("llama", tmp_path / "plain")
    base, ids = save_bitsandbytes("plain", tmp_path / "base-bnb-4bit", bnb_4bit_quant_type="nf4"), random_ids()
    adapted = get_peft_model(base, LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM"))
    adapted.save_pretrained("adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="base-bnb-4bit")
    assert (logits(load("adapter"), ids) - adapted(ids).logits).abs().max() < 1e-3


def test_an_mlx_adapter_goes_on_another_base_and_exports_for_peft(mlx, tmp_path):
    kindling("export", load_from=mlx / "llama", output="plain")
    kindling("export", load_from="plain", lora_weight=mlx / "llama-adapter", merge=0, output="peft")
    assert json.loads((tmp_path / "peft/adapter_config.json").read_text())["lora_alpha"] == 20 * 8
    assert torch.equal(logits(load("peft"), random_ids()), logits(load(mlx / "llama-adapter"), random_ids()))


def test_an_export_that_an_mlx_adapter_needs_is_not_replaced(mlx):
    flags = {"load_from": mlx / "llama", "output": mlx / "plain", "overwrite": 1}
    kindling("export", **flags)
    edit_json(mlx / "llama-adapter/adapter_config.json", model="plain")
    assert "llama-adapter needs" in refusal("export", **flags)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fine_tune_type": "dora"}, "mlx_lm.fuse"),
        ({"lora_parameters": {"rank": 8}}, "no scale"),
        ({"model": "gone"}, "--load_from BASE --lora_weight"),
        ({"model": "qwen3_moe"}, "does not match this base model"),
    ],
)
def test_an_mlx_adapter_that_cannot_apply_is_refused(changes, message, mlx):
    edit_json(mlx / "llama-adapter/adapter_config.json", **changes)
    assert message in refusal("chat", load_from=mlx / "llama-adapter", prompt="a")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, "with GPTQ"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "with AWQ"),
        ({"quant_method": "fp8"}, "with FP8"),
        ({"quant_method": "compressed-tensors"}, "with 'compressed-tensors'"),
        ({"bits": 4, "group_size": 32, "mode": "future"}, "mode future"),
        ({"bits": 4, "group_size": 32, "lm_head": {"bits": 7}}, "at 7 bits"),
        ("4bit", "not an object"),
    ],
)
def test_another_quantization_is_refused_by_name(settings, message, mlx):
    edit_json(mlx / "llama/config.json", quantization=None, quantization_config=settings)
    assert message in refusal("chat", load_from=mlx / "llama", prompt="a")


def test_another_quantization_is_refused_before_its_weights_are_fetched(hub):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "awq"}}
    hub.files = {"config.json": json.dumps(config).encode(), "model.safetensors": b"gigabytes"}
    assert "with AWQ" in spawn("chat", load_from="someone/model").communicate()[1]
    assert set(hub.fetched) == {"config.json"}


def test_a_quantized_tensor_that_lacks_a_part_is_named(mlx):
    tensors = load_file(mlx / "qwen3_moe/model.safetensors")
    kept = {name: tensor.clone() for name, tensor in tensors.items() if name != "model.embed_tokens.biases"}
    save_file(kept, mlx / "qwen3_moe/model.safetensors")
    assert "model.embed_tokens.weight is incomplete" in refusal("chat", load_from=mlx / "qwen3_moe", prompt="a")


def test_opening_a_quantized_folder_keeps_no_dequantized_tensor(mlx, tmp_path):
    weights = open_model(str(mlx / "llama"), tmp_path).weights
    first, second = (weights["model.embed_tokens.weight"] for _ in range(2))
    assert torch.equal(first, second)
    assert first.data_ptr() != second.data_ptr()
