"""A GGUF file loads for chat and as a base for tuning, or is refused with its own message."""

import struct

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

from families import save_family
from kindling.formats.gguf.container import GgufFile
from kindling.formats.lookup import open_model
from kindling.model import load
from kindling.model.loading import save
from support import (
    AWKWARD,
    STOCK_SHAPES,
    exported,
    kindling,
    logits,
    program,
    random_ids,
    random_model,
    read_run,
    refusal,
    stock_model,
    tokenizer,
)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The file of a tiny Granite."""
    folder = tmp_path_factory.mktemp("gguf")
    save_family("granite", folder / "granite")
    kindling("export", load_from=folder / "granite", output=folder / "granite.gguf", verify=0)
    return folder / "granite.gguf"


def rewrite(source, target, changes, tensors=lambda tensors: tensors):
    """Copy a file with other keys or tensors. A key that is changed to None is left out."""
    file = GgufFile.open(source)
    keys = {key: value for key, value in (file.keys | changes).items() if value is not None}
    writer = gguf.GGUFWriter(target, keys.pop("general.architecture"))
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors({name: file.read(name).float() for name in file.tensors}).items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_the_header_and_the_tensors_are_read_as_the_gguf_package_reads_them(original):
    ours, theirs = GgufFile.open(original), gguf.GGUFReader(original)
    keys = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.keys == {key: pytest.approx(value) if type(value) is float else value for key, value in keys.items()}
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        assert (ours.read(tensor.name).numpy() == gguf.dequantize(tensor.data, tensor.tensor_type)).all()


@pytest.mark.parametrize("shape", sorted(STOCK_SHAPES.keys() - {"raw gates"}))
def test_the_families_of_our_own_transformer_load_again(shape, tmp_path):
    stock = stock_model(shape, tmp_path / "stock")
    kindling("export", load_from="stock", output="model.gguf", quant="f32", verify=0)
    assert (logits(load("model.gguf"), random_ids()) - stock(random_ids()).logits).abs().max() < 1e-4


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_the_tokenizer_and_the_template_load_again(kind, tmp_path):
    save(random_model(kind), tmp_path / "model")
    kindling("export", load_from="model", output="model.gguf", verify=0)
    read, own = open_model("model.gguf", tmp_path).tokenizer, tokenizer(kind)
    texts = [*AWKWARD, "<think> and <|im_end|>"]
    assert read.encode_batch(texts) == own.encode_batch(texts)
    assert (read.token_bytes, read.stop_ids, read.template) == (own.token_bytes, own.stop_ids, own.template)


@pytest.mark.parametrize("quant", ["bf16", "q4_0", "q4_k_m"])
def test_a_quantized_file_gives_the_logits_that_transformers_gets_from_it(quant, tmp_path):
    program("llama-quantize")
    model = random_model(hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=1, model_type="llama")
    save(model, tmp_path / "model")
    kindling("export", load_from="model", output="model.gguf", quant=quant, verify=0)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf", dtype=torch.float32)
    ours = logits(load("model.gguf"), random_ids())
    assert (ours - theirs(random_ids()).logits).abs().max() < 1e-3
    assert (ours - logits(model, random_ids())).abs().max() > 0.01


def test_a_quantized_file_is_tuned_chats_and_is_exported_again(original, files, tmp_path):
    program("llama-server")
    before = original.read_bytes()
    flags = {"from_weight": original, "data_path": files / "chats.jsonl", "max_steps": 4, "learning_rate": 0.01}
    for command, name in (("lora", "lora"), ("sft", "full_sft")):
        kindling(command, **flags, val_fraction=0.1)
        run = read_run(tmp_path / "out" / name)
        assert run["after"]["val_loss"] < run["before"]["val_loss"]
    assert kindling("chat", load_from=original, prompt="Hi", max_new_tokens=8, temperature=0).out.strip()
    assert exported(load_from="lora") < 1e-5
    assert "the model itself" in refusal("export", load_from="lora", output=original, overwrite=1)
    assert original.read_bytes() == before


def test_keys_as_llama_cpps_converter_writes_them_give_the_same_model(original, tmp_path):
    changes = {
        "granite.attention.head_count_kv": [2, 2],
        "granite.attention.key_length": None,
        "granite.attention.value_length": None,
        "granite.expert_count": 0,
        "granite.rope.scaling.finetuned": True,
        "kindling.chats": None,
    }
    rewrite(original, tmp_path / "Published.GGUF", changes)
    published = load("Published.GGUF")
    assert logits(published, random_ids()).equal(logits(load(original), random_ids()))
    assert published.lineage.chats


def test_a_file_on_the_hub_is_downloaded_alone_and_its_adapter_names_it(original, tmp_path, monkeypatch):
    snapshot = tmp_path / "snapshots/abc"
    (snapshot / "small").mkdir(parents=True)
    (snapshot / "small/model.gguf").symlink_to(original)
    requests = []
    monkeypatch.setattr("kindling.formats.lookup.download", lambda *request: requests.append(request) or snapshot)
    base = open_model("someone/name/small/model.gguf", tmp_path).base
    assert requests == [("someone/name", ["small/model.gguf"], None)]
    assert (base.name, base.revision) == ("someone/name/small/model.gguf", "abc")
    assert "has no other.gguf" in refusal("chat", load_from="someone/name/other.gguf")
    assert "There is no file model.gguf" in refusal("chat", load_from="model.gguf")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "does not begin as one"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "does not begin as one"),
        (lambda data: data[:2000], "header reaches past its end"),
        (lambda data: data[:-100], "cut short"),
        (lambda data: data[:4] + struct.pack("<I", 9) + data[8:], "its version is 9"),
        (lambda data: data[:24] + struct.pack("<Q", 2**62) + data[32:], "header reaches past its end"),
    ],
)
def test_a_damaged_file_is_refused(damage, message, original, tmp_path):
    (tmp_path / "damaged.gguf").write_bytes(damage(original.read_bytes()))
    said = refusal("chat", load_from="damaged.gguf", prompt="Hi")
    assert all(part in said for part in ("damaged.gguf", message, "download it again"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "rwkv7"}, "its architecture is 'rwkv7'"),
        ({"general.architecture": "clip"}, "image encoder"),
        ({"general.type": "adapter"}, "LoRA adapter for llama.cpp"),
        ({"split.count": 3}, "llama-gguf-split --merge"),
        ({"granite.attention.causal": False}, "it is an encoder"),
        ({"granite.expert_count": 8}, "with experts"),
        ({"granite.embedding_length": None}, "lacks 'embedding_length'"),
        ({"granite.block_count": 10**9}, "more blocks than tensors"),
        ({"granite.attention.value_length": 10**9}, "attention.value_length is 1,000,000,000"),
        ({"granite.attention.head_count_kv": 1}, "its heads add up to 16"),
        ({"granite.block_count": 3}, "lacks the tensor model.layers.2"),
        ({"granite.feed_forward_length": 64}, "calls for floats [64, 64]"),
        ({"tokenizer.ggml.pre": "viking"}, "its pre-tokenizer is 'viking'"),
        ({"tokenizer.ggml.model": "bert"}, "of the kind 'bert'"),
    ],
)
def test_an_unsupported_file_gets_its_own_message(changes, message, original, tmp_path):
    rewrite(original, tmp_path / "other.gguf", changes)
    said = refusal("chat", load_from="other.gguf", prompt="Hi")
    assert said.startswith("other.gguf")
    assert message in said


def test_a_file_with_no_weights_or_an_unknown_tensor_is_refused(original, tmp_path):
    rewrite(original, tmp_path / "vocabulary.gguf", {}, lambda tensors: {})
    assert "no weights" in refusal("chat", load_from="vocabulary.gguf")
    rewrite(original, tmp_path / "more.gguf", {}, lambda tensors: tensors | {"blk.0.attn_sinks": torch.ones(4)})
    assert "blk.0.attn_sinks is not part of a granite model" in refusal("chat", load_from="more.gguf")
    assert "PEFT folder" in refusal("chat", load_from=original, lora_weight=original)
