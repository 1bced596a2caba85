import copy
import json
import re
from dataclasses import replace

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

from kindling.app.commands.export.llama_cpp import llama_server
from kindling.app.commands.export.verify import kl_divergence
from kindling.formats.config import Yarn
from kindling.formats.export.ollama import go_template
from kindling.formats.gguf.families import Llama
from kindling.formats.lookup import open_model
from kindling.model import Sampling, generate, load
from kindling.model.loading import save
from kindling.text.renderer import Renderer
from kindling.trainer.planning.presets import PRESETS
from support import (
    AWKWARD,
    MOE,
    STOCK_SHAPES,
    exchange,
    exported,
    kindling,
    logits,
    program,
    public_model,
    random_ids,
    random_model,
    real_data,
    refusal,
    snapshot,
    stock_model,
    tokenizer,
)


@pytest.fixture
def llama_cpp():
    program("llama-server")


def real_texts():
    english = real_data("pretrain/tinystories_val_excerpt.txt").read_text(encoding="utf-8")[:30_000]
    return [english, real_data("pretrain/zh_xiyouji.txt").read_text(encoding="utf-8")[:5000]]


def assert_same_ids_and_greedy_reply(model, path, texts, adapter=None):
    messages = exchange("Once upon a time", "there was", "a fox?")
    prompt = Renderer(model.tokenizer).prompt(messages)
    with llama_server(path, adapter) as server:
        for text in texts:
            assert server.tokenize(text) == model.tokenizer.encode(text)
        assert server.tokenize(server.call("/apply-template", {"messages": messages})["prompt"], True) == prompt
        theirs = server.call(
            "/completion", {"prompt": prompt, "temperature": 0, "n_predict": 24, "return_tokens": True}
        )
    assert theirs["tokens"] == generate(model, [prompt], Sampling(temperature=0, max_new_tokens=24))[0].ids


@pytest.mark.parametrize(("kind", "use_moe"), [("bpe", 0), ("bpe", 1), ("sentencepiece", 0), ("sentencepiece", 1)])
def test_a_model_trained_here_runs_the_same_in_llama_cpp(kind, use_moe, llama_cpp, files, tmp_path):
    texts = real_texts()
    (tmp_path / "text.txt").write_text("\n".join(texts), encoding="utf-8")
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "use_moe": use_moe, "tokenizer_type": kind, "vocab_size": 2000}
    kindling("pretrain", data_path="text.txt", **shape, max_steps=10)
    kindling("sft", data_path=files / "chats.jsonl", max_steps=15)
    assert exported() < 1e-5
    unseen = real_data("pretrain/tinyshakespeare.txt").read_text(encoding="utf-8")[:20_000]
    assert_same_ids_and_greedy_reply(load("full_sft"), tmp_path / "model.gguf", [*texts, unseen, *AWKWARD])


@pytest.mark.slow
def test_smollm2_runs_the_same_in_llama_cpp(llama_cpp, tmp_path):
    assert exported(load_from=public_model()) < 1e-5
    assert_same_ids_and_greedy_reply(load(public_model()), tmp_path / "model.gguf", [*real_texts(), *AWKWARD])


@pytest.mark.parametrize("shape", sorted(STOCK_SHAPES.keys() - {"raw gates"}))
def test_each_public_shape_runs_the_same_in_llama_cpp(shape, llama_cpp, tmp_path):
    stock_model(shape, tmp_path / "stock")
    assert exported(load_from="stock") < 1e-5
    has_head = "output.weight" in [tensor.name for tensor in gguf.GGUFReader("model.gguf").tensors]
    assert has_head == (shape != "qwen2")


def test_yarn_runs_the_same_in_llama_cpp(llama_cpp, tmp_path):
    save(random_model(head_dim=32, rope_scaling=Yarn(4, 128)), tmp_path / "model")
    assert exported(load_from="model") < 1e-5


def test_a_llama_2_tokenizer_with_its_leading_space_and_bos_agrees(llama_cpp, tmp_path):
    definition, bos = copy.deepcopy(tokenizer("sentencepiece").definition), "<|im_start|>"
    steps = [{"type": "Prepend", "prepend": "▁"}, definition["normalizer"]]
    first, text = {"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    special = {bos: {"id": bos, "ids": [tokenizer("sentencepiece").control[bos]], "tokens": [bos]}}
    definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
    definition["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [first, text],
        "pair": [first, text],
        "special_tokens": special,
    }
    model = random_model("sentencepiece")
    model.tokenizer = replace(model.tokenizer, definition=definition, roles=model.tokenizer.roles | {"bos_token": bos})
    save(model, tmp_path / "model")
    assert exported(load_from="model") < 1e-5
    assert gguf.GGUFReader("model.gguf").get_field("tokenizer.ggml.add_bos_token").contents()


def test_coarser_types_are_smaller_and_cost_more(llama_cpp, tmp_path):
    program("llama-quantize")
    save(
        random_model(
            hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=1, tie_word_embeddings=False
        ),
        tmp_path / "model",
    )
    quants = ["f32", "f16", "bf16", "q8_0", "Q6_K", "q4_0"]
    costs = [exported(load_from="model", quant=quant, output=f"{quant}.gguf") for quant in quants]
    sizes = [(tmp_path / f"{quant}.gguf").stat().st_size for quant in quants]
    assert costs == sorted(costs)
    assert costs[3] < 0.01 < costs[5] < 1
    assert sizes == sorted(sizes, reverse=True)
    assert not list(tmp_path.glob(".*"))


def test_an_adapter_runs_the_same_merged_and_apart(llama_cpp, files, tmp_path):
    stock_model("llama", tmp_path / "stock")
    kindling("lora", from_weight="stock", data_path=files / "chats.jsonl", max_steps=8, learning_rate=0.01)
    assert exported(load_from="lora", output="merged.gguf") < 1e-5
    assert exported(load_from="lora", output="apart.gguf", merge=0) < 1e-5
    assert_same_ids_and_greedy_reply(load("lora"), tmp_path / "apart-base.gguf", [], tmp_path / "apart.gguf")
    assert (tmp_path / "apart.Modelfile").read_text().startswith('FROM "./apart-base.gguf"\nADAPTER "./apart.gguf"\n')


def test_a_divergence_that_is_not_a_number_fails_verification(llama_cpp, tuned, monkeypatch):
    monkeypatch.setattr("kindling.app.commands.export.verify.kl_divergence", lambda *_: float("nan"))
    assert "computes something else" in refusal("export", load_from=tuned, output="model.gguf", quant="f32")


@pytest.mark.parametrize(("fault", "message"), [("rope", "computes something else"), ("merges", "other token ids")])
def test_verify_catches_a_planted_fault_and_leaves_no_file(fault, message, llama_cpp, tmp_path, monkeypatch):
    stock_model("llama", tmp_path / "stock")
    if fault == "rope":
        monkeypatch.setattr(Llama, "layouts", lambda *_: {})
    else:
        add = gguf.GGUFWriter.add_token_merges
        monkeypatch.setattr(gguf.GGUFWriter, "add_token_merges", lambda writer, merges: add(writer, merges[:-20]))
    assert message in refusal("export", load_from="stock", quant="f32", output="made/model.gguf")
    assert not list((tmp_path / "made").iterdir())


def test_divergence_is_the_forward_kl():
    assert kl_divergence([0.9, 0.1], [0.5, 0.5]) == pytest.approx(0.368064, abs=1e-6)
    assert kl_divergence([0.9], [0.5]) == pytest.approx(0.368064, abs=1e-6)


def test_rows_that_fit_no_block_stay_f16_and_it_says_so(llama_cpp, tmp_path):
    save(random_model(hidden_size=80), tmp_path / "model")
    assert "stay f16" in kindling("export", load_from="model", output="model.gguf", verify=1).err
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader("model.gguf").tensors}
    assert (types["blk.0.ffn_up.weight"], types["blk.0.ffn_down.weight"]) == ("F16", "Q8_0")


def test_our_presets_fit_q8_0_and_from_5m_up_the_k_quants():
    for name, shape in PRESETS.items():
        block = 32 if name in ("1m", "2m") or name.startswith("minimind") else 256
        assert not any(
            row % block
            for row in (shape.hidden_size, shape.intermediate_size, shape.num_attention_heads * shape.head_dim)
        )


def test_the_modelfile_has_the_template_the_stops_and_no_repeat_penalty(tuned, tmp_path):
    kindling("export", load_from=tuned, output="my model.gguf", verify=0)
    text = (tmp_path / "Modelfile").read_text()
    assert text.startswith('FROM "./my model.gguf"\n')
    for line in ('stop "<|im_end|>"', "repeat_penalty 1", "num_ctx 2048"):
        assert f"\nPARAMETER {line}\n" in text
    assert all(part in text for part in (":= $.Tools }}", "<tool_call>", "<|im_start|>assistant"))


def test_a_public_models_go_template_writes_what_its_own_does(tmp_path):
    template = go_template(open_model(public_model(), tmp_path))
    assert "named SmolLM" in template
    assert template.endswith('{{ "<|im_end|>\\n<|im_start|>assistant\\n" }}')


@pytest.mark.parametrize(("quant", "dtype"), [("f32", torch.float32), ("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_a_transformers_folder_is_clean_and_in_the_chosen_type(quant, dtype, tuned, tmp_path, monkeypatch):
    monkeypatch.setattr("kindling.formats.weights.SHARD_BYTES", 50_000)
    kindling("export", load_from=tuned, format="transformers", quant=quant, output="clean")
    stock = AutoModelForCausalLM.from_pretrained("clean")
    assert stock.dtype == dtype
    tolerance = 1e-4 if quant == "f32" else 0.1
    assert (stock.float()(random_ids()).logits - logits(load(tuned), random_ids())).abs().max() < tolerance
    assert load("clean").lineage == load(tuned).lineage
    assert not any(str(tuned.parent.parent).encode() in content for content in snapshot(tmp_path / "clean").values())
    assert not (tmp_path / "clean/checkpoints").exists()
    assert not list(tmp_path.glob("clean/.*"))
    assert re.search(r"\| sft \| `chats.jsonl` \| 12 \|.*val_bpb \d.* -> ", (tmp_path / "clean/README.md").read_text())


def test_the_config_has_the_older_spellings_that_mlx_reads(tmp_path):
    save(random_model(**MOE, rope_theta=777.0), tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    assert fields["rope_theta"] == fields["rope_parameters"]["rope_theta"] == 777
    assert fields["num_experts"] == fields["num_local_experts"] == 4


def test_nothing_is_replaced_unasked(tuned, tmp_path):
    (tmp_path / "Modelfile").write_text("mine")
    for output in ("model.gguf", "folder"):
        kindling("export", load_from=tuned, output=output, verify=0)
        assert "--overwrite" in refusal("export", load_from=tuned, output=output)
    (tmp_path / "folder/LICENSE").write_text("mine")
    kindling("export", load_from=tuned, output="folder", overwrite=1)
    assert (tmp_path / "folder/LICENSE").read_text() == (tmp_path / "Modelfile").read_text() == "mine"
    assert "the model itself" in refusal("export", load_from=tuned, output=tuned, overwrite=1)


def test_what_gguf_cannot_hold_is_refused_and_leaves_no_file(tmp_path, monkeypatch):
    stock_model("raw gates", tmp_path / "gates")
    odd = random_model()
    definition = copy.deepcopy(odd.tokenizer.definition)
    definition["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = r"\w+"
    save(replace(odd, tokenizer=replace(odd.tokenizer, definition=definition)), tmp_path / "odd")
    odd.backbone.head.data[0, 0] = 1e6
    save(odd, tmp_path / "large")
    monkeypatch.setenv("PATH", "")
    for flags, message in [
        ({"load_from": "gates"}, "norm_topk_prob"),
        ({"load_from": "odd"}, r"pre-tokenizer \w+"),
        ({"load_from": "large", "quant": "f16"}, "not finite"),
        ({"load_from": "large", "quant": "q4_k_m"}, "llama-quantize on PATH"),
        ({"load_from": "large", "verify": 1}, "llama-server on PATH"),
        ({"load_from": "large", "merge": 0}, "no adapter"),
        ({"load_from": "large", "format": "transformers", "quant": "q8_0"}, "is for --format gguf"),
    ]:
        assert message in refusal("export", **flags, output="made/model.gguf")
        assert not list(tmp_path.glob("made/*"))
