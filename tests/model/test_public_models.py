import json
import socket
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from kindling.formats.hub import refusal as hub_refusal
from kindling.formats.hub import without_site
from kindling.formats.lookup import newest_model, open_model
from kindling.formats.weights import open_tensors, read_weights, reading_in_bulk
from kindling.model import Sampling, generate, load
from kindling.model.loading import load_saved, save
from kindling.text.renderer import Renderer
from support import (
    CPU,
    MOE,
    STOCK_SHAPES,
    exchange,
    kindling,
    logits,
    public_model,
    random_ids,
    random_model,
    refusal,
    save_pth,
    spawn,
    stock_model,
)


@pytest.mark.parametrize("shape", STOCK_SHAPES)
def test_a_model_that_transformers_made_gives_the_same_logits_and_stays_what_it_was(shape, tmp_path):
    stock, ids = stock_model(shape, tmp_path / "stock"), random_ids(length=100)
    assert len(list(tmp_path.glob("stock/*.safetensors"))) > 1
    model = load("stock")
    assert (logits(model, ids) - stock(ids).logits).abs().max() < 1e-4
    kindling("export", load_from="stock", output="again")
    again = transformers.AutoModelForCausalLM.from_pretrained("again")
    assert type(again) is type(stock)
    assert torch.equal(again(ids).logits, stock(ids).logits)


@pytest.mark.slow
def test_smollm2_equals_transformers():
    model = load(public_model())
    stock = transformers.AutoModelForCausalLM.from_pretrained(public_model(), dtype=torch.float32)
    stock_tokenizer = transformers.AutoTokenizer.from_pretrained(public_model())
    for question in ("What is the capital of France?", "Write a haiku about 3 owls 🦉."):
        prompt = Renderer(model.tokenizer).prompt(exchange(question))
        expected = stock_tokenizer.apply_chat_template(
            exchange(question), add_generation_prompt=True, return_dict=False
        )
        assert prompt == expected
        whole = stock.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)
        assert (
            prompt + generate(model, [prompt], Sampling(temperature=0, max_new_tokens=16))[0].ids == whole[0].tolist()
        )
        with torch.no_grad():
            assert (logits(model, whole) - stock(whole).logits).abs().max() < 1e-4


def edit_config(folder, **changes):
    fields = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({name: value for name, value in fields.items() if value is not None})
    )


@pytest.mark.parametrize("dropped", ["rope_theta", "rope_parameters"])
def test_the_rope_base_is_read_in_either_spelling(dropped, tmp_path):
    save(random_model(rope_theta=777.0), tmp_path)
    edit_config(tmp_path, **{dropped: None})
    assert load(tmp_path).backbone.config.rope_theta == 777


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architectures": ["Qwen3ForQuestionAnswering"]}, "QuestionAnswering"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "unexpected tensor model.layers.1"),
        ({"intermediate_size": 48}, "calls for floats [48, 32]"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(changes, message, tmp_path):
    save(random_model(), tmp_path / "model")
    edit_config(tmp_path / "model", **changes)
    assert message in refusal("export", load_from="model", output="made/model.gguf")
    assert not (tmp_path / "made").exists()


def test_a_cut_off_weights_file_is_named(tmp_path):
    save(random_model(), tmp_path)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-100])
    assert "model.safetensors is missing or damaged" in refusal("chat", load_from=tmp_path, prompt="a")


def test_weights_that_are_read_in_bulk_share_a_few_mappings_and_come_unchanged(tmp_path, monkeypatch):
    save_file({name: torch.ones(100) for name in "abcde"}, tmp_path / "model.safetensors")
    weights, opened = read_weights(tmp_path), []
    monkeypatch.setattr("kindling.formats.weights.MAPPED_BYTES", 1000)
    monkeypatch.setattr("kindling.formats.weights.open_tensors", lambda path: opened.append(path) or open_tensors(path))
    with reading_in_bulk():
        assert sum(tensor.sum() for tensor in weights.values()) == 500
        assert len(opened) == 2
        weights["a"].zero_()
        assert weights["a"].sum() == 100
    assert weights["b"].sum() == 100 and len(opened) == 4


def test_a_tied_head_that_is_stored_twice_must_agree(tmp_path):
    save(random_model(), tmp_path)
    weights = {name: weight.clone() for name, weight in load_file(tmp_path / "model.safetensors").items()}
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"] + 1}, tmp_path / "model.safetensors")
    assert "tie_word_embeddings" in refusal("chat", load_from=tmp_path, prompt="a")


@pytest.mark.parametrize("shape", [{}, MOE | {"num_experts_per_tok": 1}], ids=["dense", "moe"])
def test_a_minimind_file_is_found_by_its_stage_name(shape, files, tmp_path):
    model = save_pth(tmp_path / "out/full_sft_32.pth", **shape)
    opened = open_model("full_sft", tmp_path / "out", str(files / "tokenizer"))
    assert torch.equal(logits(load_saved(opened, CPU), random_ids()), logits(model, random_ids()))
    assert "--tokenizer" in refusal("chat", weight="full_sft", prompt="a")


def test_a_minimind_file_can_be_tuned_and_its_own_adapters_apply(files, tmp_path):
    model = save_pth(tmp_path / "out/full_sft_32.pth")
    kindling("lora", tokenizer=files / "tokenizer", data_path=files / "chats.jsonl", lora_name="mine", max_steps=2)
    kindling("chat", load_from="mine", prompt="a", max_new_tokens=1)

    a, b, layer = torch.randn(4, 32), torch.randn(32, 4), "model.layers.1.self_attn.q_proj"
    torch.save({f"{layer}.lora.A.weight": a, f"{layer}.lora.B.weight": b}, tmp_path / "out/lora_identity_32.pth")
    kindling("export", weight="full_sft", lora_weight="lora_identity", tokenizer=files / "tokenizer", output="merged")
    expected = model.backbone.layers[1].self_attn.q_proj.weight + b @ a
    torch.testing.assert_close(load_file("merged/model.safetensors")[f"{layer}.weight"], expected.detach())


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_a_pth_file_runs_no_code_and_is_checked_key_by_key(files, tmp_path):
    flags = {"load_from": "model.pth", "tokenizer": files / "tokenizer", "prompt": "a"}
    torch.save({"model.embed_tokens.weight": Trap()}, "model.pth")
    assert "never loaded" in refusal("chat", **flags)
    assert not (tmp_path / "sprung").exists()
    save_pth(tmp_path / "model.pth")
    torch.save(torch.load("model.pth") | {"model.layers.0.extra": torch.ones(1)}, "model.pth")
    assert "unexpected tensor model.layers.0.extra" in refusal("chat", **flags)


@pytest.mark.parametrize(
    ("code", "message"), [("GatedRepo", "is gated"), ("RepoNotFound", "has no model"), (None, "cannot be reached")]
)
def test_a_hub_model_that_cannot_be_had_is_refused(code, message, hub):
    hub.files = {"config.json": b"{}"}
    hub.refuse(code)
    process = spawn("chat", load_from="someone/model", prompt="a")
    said = process.communicate()[1]
    assert (process.returncode, said.count("\n")) == (2, 1), said
    assert message in said


def test_a_pasted_address_is_read_and_a_repository_of_gguf_files_names_them(hub):
    hub.files = {"model-q4_0.gguf": b"weights", "README.md": b"A model."}
    said = spawn("chat", load_from="https://huggingface.co/someone/model/tree/main").communicate()[1]
    assert "only GGUF files. Name one of them: someone/model/model-q4_0.gguf" in said
    assert without_site("https://hf.co/a/b/resolve/main/c/d.gguf?download=true") == "a/b/c/d.gguf"
    assert without_site(other := "https://huggingface.co/a/b/tree/another-branch") == other
    assert "payment is required" in str(hub_refusal("a/b", 402))


def test_a_hub_that_never_answers_is_given_up(hub, monkeypatch):
    code = "import kindling.formats.hub as hub; hub.TIMEOUT_SECONDS = 0.1; hub.download('a/b', ['*'])"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)
    assert "cannot be reached" in said.stderr


def test_an_unsupported_hub_model_is_refused_before_its_weights_are_fetched(hub):
    hub.files = {"config.json": b'{"model_type": "bert"}', "model.safetensors": b"gigabytes"}
    assert (
        "someone/model: in config.json, bert is an encoder" in spawn("chat", load_from="someone/model").communicate()[1]
    )
    assert set(hub.fetched) == {"config.json"}


def test_a_models_weights_come_from_the_commit_whose_config_was_checked(hub, tmp_path):
    save(random_model(), tmp_path / "source")
    hub.files = {path.name: path.read_bytes() for path in (tmp_path / "source").iterdir()}
    chat = spawn("chat", load_from="someone/model", prompt="Hello", max_new_tokens=1)
    errors = chat.communicate()[1]
    assert chat.returncode == 0, errors
    assert hub.lookups == 1


@pytest.mark.slow
def test_a_downloaded_model_and_its_adapter_work_without_a_network(hub, files, tmp_path):
    save(random_model(), tmp_path / "source")
    hub.files = {path.name: path.read_bytes() for path in (tmp_path / "source").iterdir()}
    training = spawn("lora", from_weight="someone/model", data_path=files / "chats.jsonl", max_steps=1)
    assert "Saved out" in training.communicate()[1]
    assert (
        json.loads((tmp_path / "out/lora/adapter_config.json").read_text())["base_model_name_or_path"]
        == "someone/model"
    )
    hub.close()
    assert "Saved" in spawn("export", load_from="lora", output="merged").communicate()[1]


@pytest.mark.parametrize("module", ["lm_head", "embed_tokens"])
def test_an_adapter_outside_the_blocks_is_refused_with_its_cause(module, tmp_path):
    import peft

    stock = stock_model(next(iter(STOCK_SHAPES)), tmp_path / "stock")
    peft.get_peft_model(stock, peft.LoraConfig(target_modules=["q_proj", module])).save_pretrained(tmp_path / "lora")
    said = refusal("chat", load_from=tmp_path / "stock", lora_weight=tmp_path / "lora")
    assert f"{module}, but Kindling adapts only the blocks' linear layers" in said


def test_a_classifier_is_known_by_its_architecture_and_not_by_its_name(tmp_path):
    (folder := tmp_path / "news").mkdir()
    for architecture, newest in (("LlamaForCausalLM", folder), ("LlamaForSequenceClassification", None)):
        fields = {"architectures": [architecture], "_name_or_path": "me/News-Classification-SFT"}
        (folder / "config.json").write_text(json.dumps(fields, indent=2))
        assert newest_model(tmp_path) == newest
