"""Each family's GGUF file computes in llama.cpp what transformers computes."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import GemmaTokenizer, GPT2Tokenizer, LlamaTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer

from families import FAMILIES, save_family
from kindling.app.commands.export import verify
from kindling.app.commands.export.llama_cpp import llama_server
from kindling.formats.adapter_folder import write_adapter
from kindling.formats.gguf.container import GgufFile
from kindling.formats.gguf.families import Mistral, Phi3
from kindling.formats.gguf.gemma import Gemma3
from kindling.formats.gguf.pre_tokenizers import (
    PRE_TOKENIZERS,
    pre_tokenizer_name,
    unsupported_step,
    why_combining_marks_differ,
)
from kindling.formats.gguf.support import gguf_obstacle
from kindling.formats.gguf.vocabulary import NEVER_STRIPPING, read_tokenizer
from kindling.formats.lookup import open_model
from kindling.model import load
from kindling.model.loading import save
from kindling.model.lora import new_adapter, select_layers
from kindling.text.renderer import Renderer
from kindling.text.template import CHATML
from support import AWKWARD, exchange, exported, kindling, logits, program, random_ids, random_model, refusal, tokenizer

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.3, 1.6, 2.0, 2.5, 3.0],
    "long_factor": [1.5, 3.0, 5.0, 8.0, 12.0, 20.0],
}
GEMMA_3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
# Each family as its published models are, where that differs from the tiny model in FAMILIES.
SHAPES = {name: (name, {}) for name in FAMILIES} | {
    "gemma3": ("gemma3", {"rope_parameters": GEMMA_3_ROPE}),
    "gemma4": ("gemma4", {"use_double_wide_mlp": True}),
    "gemma4 large": (
        "gemma4",
        {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "lfm2": ("lfm2", {"block_auto_adjust_ff_dim": True, "block_multiple_of": 32, "intermediate_size": 130}),
    "granite4 mamba": ("granite4 mamba", {"position_embedding_type": "nope"}),
    "phi3": (
        "phi3",
        {"sliding_window": None, "rope_parameters": LONGROPE, "original_max_position_embeddings": 256},
    ),
    "mistral": ("mistral", {"sliding_window": 100}),
}
# The pre-tokenizer of Granite 4 and OLMo 2, as their tokenizer.json has it.
GRANITE_REGEX = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture
def llama_cpp():
    program("llama-server")


@pytest.fixture(autouse=True)
def fewer_positions(monkeypatch):
    """With the prompt, the text is still five times as long as the tiny models' sliding window."""
    monkeypatch.setattr(verify, "MAX_POSITIONS", 32)


def save_shape(shape, folder):
    name, changes = SHAPES[shape]
    return save_family(name, folder, **changes)


def save_random_adapter(base, folder):
    """It adapts every layer that can be adapted, and changes the logits as much as a misplaced weight would."""
    saved = open_model(str(base), folder)
    adapter = new_adapter(saved.config, select_layers(saved.config, (), None), 4, 8, 0, seed=0)
    for _, b in adapter.matrices.values():
        b.normal_(std=0.1)
    write_adapter(folder, adapter, saved.fingerprinted_base(), saved.config)


def with_steps(original, **parts):
    """Return the tokenizer with another normalizer or pre-tokenizer."""
    changes = {name: step and json.loads(step.__getstate__()) for name, step in parts.items()}
    return replace(original, definition=original.definition | changes)


@pytest.mark.parametrize("shape", SHAPES)
def test_each_family_and_its_adapter_run_the_same_in_llama_cpp_and_the_file_loads_again(shape, llama_cpp, tmp_path):
    stock = save_shape(shape, tmp_path / "stock")
    save_random_adapter(tmp_path / "stock", tmp_path / "adapter")
    assert exported(load_from="adapter", merge=0) < 1e-5
    assert (logits(load("model-base.gguf"), random_ids()) - stock(random_ids()).logits).abs().max() < 1e-4


@pytest.mark.parametrize("shape", ["gemma4", "granite4", "qwen3.5"])
def test_verification_compares_with_transformers_own_result(shape, tmp_path):
    stock = save_shape(shape, tmp_path / "stock")
    (ids,) = random_ids(rows=1)
    log_probs = verify.reference_log_probs(open_model("stock", tmp_path), ids.tolist(), [3, 20])
    assert (log_probs - stock(ids[None]).logits[0, [3, 20]].log_softmax(-1)).abs().max() < 1e-4


def test_a_merged_adapter_runs_the_same_in_llama_cpp(llama_cpp, tmp_path):
    stock = save_shape("granite4", tmp_path / "stock")
    save_random_adapter(tmp_path / "stock", tmp_path / "adapter")
    assert exported(load_from="adapter") < 1e-5
    merged = logits(load("model.gguf"), random_ids())
    assert (merged - logits(load("adapter"), random_ids())).abs().max() < 1e-4
    assert (merged - stock(random_ids()).logits).abs().max() > 0.1


def test_verification_goes_past_a_window_that_is_longer_than_its_story(llama_cpp, tmp_path, monkeypatch):
    save_family("gemma3", tmp_path / "stock", sliding_window=100)
    assert exported(load_from="stock") < 1e-5
    to_metadata = Gemma3.to_metadata
    monkeypatch.setattr(Gemma3, "to_metadata", lambda *args: to_metadata(*args) | {"attention.sliding_window": 500})
    assert exported(load_from="stock", overwrite=1) > 1e-3


@pytest.mark.parametrize(("name", "table"), [("mistral", Mistral), ("phi3", Phi3)])
def test_the_context_ends_at_a_window_that_llama_cpp_ignores(name, table, llama_cpp, tmp_path, monkeypatch):
    save_family(name, tmp_path / "stock")
    said = kindling("export", load_from="stock", output="model.gguf", quant="f32").err
    assert "limited to 8 tokens" in said
    assert "KL from float32 0.00000" in said
    assert "num_ctx 8\n" in (tmp_path / "Modelfile").read_text()
    monkeypatch.setattr(table, "context_limit", lambda *_: None)
    assert "computes something else" in refusal("export", load_from="stock", output="long.gguf", quant="f32")


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("gemma3", {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar=7"),
        ("gemma3", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping=5.0"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "no_rope_layers"),
        ("lfm2", {"conv_bias": True}, "conv_bias=True"),
        ("granite4", {"num_local_experts": 2, "num_experts_per_tok": 1}, "num_local_experts=2"),
        ("olmo2", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "scaling dynamic"),
    ],
)
def test_an_option_that_llama_cpp_lacks_is_refused_by_name(name, changes, reason, tmp_path):
    save_family(name, tmp_path / "stock", **changes)
    assert reason in refusal("export", load_from="stock", output="made/model.gguf")
    assert not (tmp_path / "made").exists()


def test_training_says_beforehand_that_a_family_has_no_gguf_and_names_the_other_route(files, tmp_path):
    save_family("gpt2", tmp_path / "gpt2")
    save_family("olmo2", tmp_path / "olmo2")
    flags = {"data_path": files / "chats.jsonl", "max_steps": 1, "val_fraction": 0.03}
    assert "GGUF" not in kindling("lora", from_weight="olmo2", save_weight="other", **flags).err
    said = kindling("lora", from_weight="gpt2", **flags).err
    assert "no GGUF files of the gpt2 family" in said
    assert said.index("--format transformers") < said.index("step 1")
    assert "--format transformers" in refusal("export", load_from="lora")
    kindling("export", load_from="lora", format="transformers", output="folder")
    assert (tmp_path / "folder/model.safetensors").is_file()


def test_asking_whether_a_model_can_be_exported_needs_no_gguf_package(tmp_path):
    save(random_model(), tmp_path / "model")
    code = (
        "import sys, pathlib; sys.modules['gguf'] = None; from kindling.formats.lookup import open_model; "
        "from kindling.formats.gguf.support import gguf_obstacle; saved = open_model('model', pathlib.Path()); "
        "assert gguf_obstacle(saved.config, saved.tokenizer) is None"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


@pytest.mark.parametrize(
    ("stock_class", "name"), [(GPT2Tokenizer, "gpt-2"), (Qwen2Tokenizer, "qwen2"), (Qwen3_5Tokenizer, "qwen35")]
)
def test_the_pre_tokenizers_of_transformers_are_recognized(stock_class, name):
    backend = stock_class().backend_tokenizer
    theirs = with_steps(tokenizer(), normalizer=backend.normalizer, pre_tokenizer=backend.pre_tokenizer)
    assert (unsupported_step(theirs), pre_tokenizer_name(theirs)) == (None, name)


def test_granites_pre_tokenizer_is_recognized_and_a_normalizer_is_refused():
    split = pre_tokenizers.Split(Regex(GRANITE_REGEX), "removed", invert=True)
    steps = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
    granite = with_steps(tokenizer(), pre_tokenizer=steps)
    assert (unsupported_step(granite), pre_tokenizer_name(granite)) == (None, "dbrx")
    lowercasing = with_steps(granite, normalizer=normalizers.Lowercase())
    assert "the normalizer Lowercase" in gguf_obstacle(random_model().backbone.config, lowercasing)


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_splits_as_llama_cpp_does(name, llama_cpp, tmp_path, monkeypatch):
    """Every pair of the text's characters is a token, so a split in another place gives other ids."""
    characters = [*"aAbBsStT12'./", "Ġ", "Ċ", "Ì"]  # A space, a newline, and a combining accent's first byte.
    merges = [[left, right] for left in characters for right in characters]
    tokens = [*tokenizer().control, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), "Aab"]
    model = random_model(vocab_size=len(tokens))
    bpe = {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges}
    added = [token for token in model.tokenizer.definition["added_tokens"] if token["special"]]
    added = [token | {"id": tokens.index(token["content"])} for token in added]
    definition = model.tokenizer.definition | {
        "model": model.tokenizer.definition["model"] | bpe,
        "added_tokens": added,
    }
    save(replace(model, tokenizer=replace(model.tokenizer, definition=definition)), tmp_path / "model")
    monkeypatch.setattr("kindling.formats.gguf.vocabulary.pre_tokenizer_name", lambda _: name)
    kindling("export", load_from="model", output="model.gguf", verify=0)

    draws = torch.randint(15, (3000,), generator=torch.Generator().manual_seed(0))
    texts = ["".join("aAbBsStT12'./ \n"[draw] for draw in draws), "Aab", *AWKWARD, "a\u0301"]
    read = open_model("model.gguf", tmp_path).tokenizer
    with llama_server(tmp_path / "model.gguf") as server:
        theirs = [server.tokenize(text) for text in texts]
    differing = [text for text, ids in zip(texts, theirs, strict=True) if ids != read.encode(text)]
    assert differing == (["a\u0301"] if why_combining_marks_differ(read) else [])
    keys = GgufFile.open(tmp_path / "model.gguf").keys
    for other in (other for other, steps in PRE_TOKENIZERS.items() if steps != PRE_TOKENIZERS[name]):
        assert theirs != read_tokenizer(keys | {"tokenizer.ggml.pre": other}).encode_batch(texts), other


@pytest.mark.parametrize(
    ("stock_class", "chats", "adds_space"),
    [(GemmaTokenizer, True, False), (LlamaTokenizer, True, False), (LlamaTokenizer, False, True)],
)
def test_sentencepiece_as_gemma_and_mistral_have_it_agrees(stock_class, chats, adds_space, llama_cpp, tmp_path):
    backend = stock_class().backend_tokenizer
    model = random_model("sentencepiece")
    theirs = with_steps(model.tokenizer, normalizer=backend.normalizer, pre_tokenizer=backend.pre_tokenizer)
    added = [token | {"special": True} for token in theirs.definition["added_tokens"]]
    theirs = replace(theirs, definition=theirs.definition | {"added_tokens": added}, template=CHATML if chats else None)
    save(replace(model, tokenizer=theirs), tmp_path / "model")
    assert exported(load_from="model") < 1e-5
    assert GgufFile.open(tmp_path / "model.gguf").keys["tokenizer.ggml.add_space_prefix"] == adds_space


def test_white_space_after_phi_3s_control_tokens_is_dropped_in_llama_cpp_too(llama_cpp, tmp_path):
    save_shape("phi3", tmp_path / "stock")
    own = tokenizer("sentencepiece")
    added = [token | {"rstrip": token["content"] not in NEVER_STRIPPING} for token in own.definition["added_tokens"]]
    added += [added[0] | {"id": 512 + index, "content": text} for index, text in enumerate(("<s>", "</s>"))]
    stripping = replace(own, definition=own.definition | {"added_tokens": added})
    stripping.save(tmp_path / "stock")
    assert Renderer(stripping).prompt(exchange("Hi")) != Renderer(own).prompt(exchange("Hi"))
    assert exported(load_from="stock") < 1e-5
    assert Renderer(load("model.gguf").tokenizer).prompt(exchange("Hi")) == Renderer(stripping).prompt(exchange("Hi"))


def test_gemma_3s_image_token_past_the_embedding_is_left_out(tmp_path):
    model = random_model()
    definition = model.tokenizer.definition
    for name, content in (("unused", "<image_soft_token>"), ("needed", "<end_of_turn>")):
        added = [*definition["added_tokens"], definition["added_tokens"][0] | {"id": 512, "content": content}]
        longer = replace(model.tokenizer, definition=definition | {"added_tokens": added})
        save(replace(model, tokenizer=longer), tmp_path / name)
    kindling("export", load_from="unused", output="model.gguf", verify=0)
    assert load("model.gguf").tokenizer.tokens == model.tokenizer.tokens
    assert "513 tokens, but the model has only 512" in refusal("export", load_from="needed")
