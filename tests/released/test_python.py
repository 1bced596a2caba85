"""A program that was written for the Python API of version 0.1.0 keeps working."""

import inspect
from dataclasses import asdict, replace

import pytest
import torch

import kindling.chat
import kindling.model
from kindling.app import api
from kindling.model import LanguageModel, Sampling
from kindling.model.loading import save
from support import ROOT, exchange, read_run


def released_sampling(*, max_new_tokens=512, temperature=0.7, top_k=0, top_p=0.9, repetition_penalty=1.0, seed=None):
    """This has the parameters of the released `Sampling`, which are too many for a line of the table below."""


# Each lambda has the parameters of the released function or class.
SIGNATURES = {
    api: {
        "Reply": lambda text, messages, finished: None,
        "chat": lambda model, messages, functions=(), **settings: None,
        "export": lambda model, **settings: None,
        "generate": lambda model, text, **sampling: None,
        "load": lambda model, **settings: None,
        "train": lambda stage, **settings: None,
    },
    kindling.model: {
        "LanguageModel": lambda transformer, tokenizer, runtime, lineage=..., lora=None: None,
        "Sampling": released_sampling,
        "generate": lambda model, prompts, sampling: None,
        "load": lambda reference, device="auto", dtype="auto", save_dir="out": None,
    },
    kindling.chat: {"safe_math_eval": lambda expression: None},
}


def broken_parameters(released, function):
    """Return the parameters that a caller could no longer pass or leave out as before. `...` is any default."""
    before, now = inspect.signature(released).parameters, inspect.signature(function).parameters
    places = [name for name, found in now.items() if found.kind is found.POSITIONAL_OR_KEYWORD]
    keywords = [name for name, found in now.items() if found.kind is found.KEYWORD_ONLY]
    broken = {name for name in (*places, *keywords) if name not in before and now[name].default is now[name].empty}
    for place, (name, old) in enumerate(before.items()):
        if old.kind is old.VAR_KEYWORD:
            continue  # The keywords are tested one by one, beside the flags.
        is_passable = name in (places + keywords if old.kind is old.KEYWORD_ONLY else places[place : place + 1])
        if not is_passable or not keeps_default(old, now[name]):
            broken.add(name)
    return broken


def keeps_default(old, new):
    if old.default is ...:
        return new.default is not new.empty
    return old.default is old.empty or new.default == old.default


@pytest.fixture
def model(tuned):
    return api.load(tuned)


@pytest.mark.parametrize("module", SIGNATURES, ids=lambda module: module.__name__)
def test_every_public_name_keeps_its_parameters(module):
    assert set(SIGNATURES[module]) <= set(module.__all__)
    for name, released in SIGNATURES[module].items():
        assert not broken_parameters(released, getattr(module, name)), name


@pytest.mark.parametrize(
    ("changed", "broken"),
    [
        (lambda model, text, seed=0, added=None: None, set()),
        (lambda model, prompt, seed=0: None, {"text", "prompt"}),
        (lambda text, model, seed=0: None, {"text", "model"}),
        (lambda model, text, *, seed=0: None, {"seed"}),
        (lambda model, text, seed=1: None, {"seed"}),
        (lambda model, text, seed=0, *, added: None, {"added"}),
    ],
)
def test_a_changed_signature_would_be_noticed(changed, broken):
    assert broken_parameters(lambda model, text, seed=0: None, changed) == broken


def test_a_mistake_raises_user_error():
    assert "UserError" in api.__all__
    with pytest.raises(api.UserError, match="absent"):
        kindling.model.load("absent")
    with pytest.raises(api.UserError, match="temperature"):
        Sampling(temperature=-1)


def test_the_calculator_returns_a_number_or_raises_value_error():
    assert kindling.chat.safe_math_eval("6 * 7") == 42
    with pytest.raises(ValueError, match="zero"):
        kindling.chat.safe_math_eval("1 / 0")


def test_sampling_is_a_frozen_dataclass():
    values = {"max_new_tokens": 3, "temperature": 1.5, "top_k": 4, "top_p": 0.5, "repetition_penalty": 1.1, "seed": 7}
    sampling = Sampling(**values)
    assert {name: getattr(sampling, name) for name in values} == values
    assert values.items() <= asdict(sampling).items()
    assert len({sampling, Sampling(**values), replace(sampling, seed=8)}) == 2


def test_a_completion_keeps_its_attributes(model):
    prompt, sampling = model.tokenizer.encode("Once upon"), Sampling(max_new_tokens=4, temperature=0)
    completion, _ = kindling.model.generate(model, [prompt, prompt[:1]], sampling)
    assert (completion.prompt, completion.sampling, completion.log_probs) == (prompt, sampling, [])
    assert completion.text == model.tokenizer.decode(completion.ids)
    assert completion.length == len(prompt) + len(completion.ids)
    assert completion.finish == ("stop" if completion.ids[-1] in model.tokenizer.stop_ids else "length")
    assert isinstance(api.generate(model, "Once upon", max_new_tokens=4), str)


def test_a_reply_has_its_attributes_and_unpacks_into_three(model):
    reply = api.chat(model, "Hello", max_new_tokens=3, temperature=0)
    text, messages, finished = reply
    assert isinstance(reply, api.Reply)
    assert (reply.text, reply.messages, reply.finished) == (text, messages, finished)
    assert messages == exchange("Hello", text)
    assert isinstance(finished, bool)


def test_the_transformer_gives_the_logits_that_generation_uses(model):
    prompt, transformer = model.tokenizer.encode("Once upon a time"), model.backbone
    output = transformer(torch.tensor([prompt]))
    hidden, routing = output
    assert output.hidden is hidden
    assert output.routing is routing is None
    assert (hidden.shape, transformer.dtype) == ((1, len(prompt), 32), torch.float32)
    logits = transformer.logits(hidden=hidden)
    torch.testing.assert_close(logits, hidden @ transformer.head.T)
    (completion,) = kindling.model.generate(model, [prompt], Sampling(max_new_tokens=1, temperature=0))
    assert completion.ids == [logits[0, -1].argmax()]

    ids, positions = torch.tensor([prompt]), torch.arange(len(prompt))[None]
    assert torch.equal(transformer(ids=ids, positions=positions).hidden, hidden)
    assert not torch.equal(transformer(ids=ids, positions=2 * positions).hidden, hidden)


def test_the_transformer_is_a_module_with_the_same_parts(model):
    transformer = model.backbone
    layer = [f"self_attn.{name}" for name in "q_proj k_proj v_proj o_proj q_norm k_norm".split()]
    layer += "mlp.gate_proj mlp.up_proj mlp.down_proj input_layernorm post_attention_layernorm".split()
    modules = ["embed_tokens", "norm", *(f"layers.{index}.{name}" for index in range(2) for name in layer)]
    assert set(transformer.state_dict()) == {f"{name}.weight" for name in modules}
    assert transformer.head is transformer.embed_tokens.weight
    assert (len(transformer.layers), transformer.lm_head, transformer.score) == (2, None, None)
    assert not transformer.training


def test_a_reward_model_gives_scores():
    transformer = kindling.model.load(ROOT / "tests/stored/v1/runs/reward").backbone
    assert transformer.config.task == "reward"
    assert transformer.scores(hidden=transformer(torch.tensor([[8, 9, 10]])).hidden).shape == (1, 3)


def test_the_config_keeps_its_attributes(model, tuned):
    config = model.backbone.config
    expected = {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 96}
    expected |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "model_type": "qwen3"}
    expected |= {"num_experts": 0, "num_experts_per_tok": 0, "norm_topk_prob": True, "task": "text"}
    expected |= {"max_position_embeddings": 2048, "rope_theta": 10_000, "rope_scaling": None}
    expected |= {"rms_norm_eps": 1e-6, "tie_word_embeddings": True}
    assert {name: getattr(config, name) for name in expected} == expected
    assert (config.qk_norm, config.qkv_bias, model.context) == (True, False, config.max_position_embeddings)
    count = sum(weight.numel() for weight in model.backbone.parameters())
    assert config.parameters() == config.parameters(active=True) == count
    scaling = api.load(tuned, inference_rope_scaling=True).backbone.config.rope_scaling
    assert (scaling.factor, scaling.original_max_position_embeddings) == (4, model.lineage.length)
    assert (scaling.beta_fast, scaling.beta_slow, scaling.attention_factor) == (32, 1, None)


def test_the_tokenizer_encodes_and_decodes(model):
    tokenizer = model.tokenizer
    ids = tokenizer.encode(text="Once upon", continuing=False)
    assert tokenizer.encode_batch(texts=["Once upon"], continuing=False) == [ids]
    assert tokenizer.decode(ids=ids) == "Once upon"
    assert b"".join(tokenizer.token_bytes[token] for token in ids) == b"Once upon"
    assert len(tokenizer) == len(tokenizer.tokens) == len(tokenizer.token_bytes) == 512


def test_the_tokenizer_describes_itself(model, tuned, tmp_path):
    tokenizer = model.tokenizer
    end_of_turn, end_of_text = tokenizer.control["<|im_end|>"], tokenizer.control["<|endoftext|>"]
    assert tokenizer.roles["eos_token"] == tokenizer.tokens[end_of_turn] == "<|im_end|>"
    assert (tokenizer.role_id(role="eos"), tokenizer.stop_ids) == (end_of_turn, (end_of_turn, end_of_text))
    assert (tokenizer.end_of_text, tokenizer.start_of_text) == (end_of_text, [])
    assert (tokenizer.is_byte_level, tokenizer.spaces_after_control, tokenizer.sentencepiece) == (True, False, None)
    assert tokenizer.definition["model"]["type"] == "BPE"
    assert "<|im_start|>" in tokenizer.template
    tokenizer.save(folder=tmp_path / "copy")
    assert tokenizer.load(folder=tmp_path / "copy").fingerprint == read_run(tuned)["tokenizer"]


def test_the_runtime_keeps_its_attributes(tuned):
    runtime = kindling.model.load(tuned, "cpu", "bfloat16").runtime
    assert (runtime.device, runtime.dtype, runtime.is_accelerator) == (torch.device("cpu"), torch.bfloat16, False)
    assert runtime.name in str(runtime)
    assert runtime.dtype_reason in str(runtime)
    assert isinstance(runtime.driver, str)
    assert runtime.choose(device="cpu", dtype="bfloat16") == runtime
    ones = runtime.put(tensor=torch.ones(2, 2))
    with runtime.autocast():
        assert (ones @ ones).dtype == torch.bfloat16
    with runtime.autocast(enabled=False):
        assert (ones @ ones).dtype == torch.float32
    runtime.synchronize()


def test_the_lineage_keeps_its_attributes(model):
    lineage = model.lineage
    assert [stage["stage"] for stage in lineage.stages] == ["pretrain", "sft"]
    assert (lineage.origin, lineage.starter, lineage.chats, lineage.tools) == (None, False, True, [])
    assert lineage.length == 256


def test_a_model_is_put_together_changed_and_saved(model, tmp_path):
    assert isinstance(model, LanguageModel)
    assert model.lora is None
    built = LanguageModel(model.backbone, model.tokenizer, model.runtime)
    weights = {name: 2 * weight for name, weight in built.backbone.state_dict().items()}
    save(built, tmp_path / "same")
    built.save(folder=tmp_path / "doubled", state=weights)
    torch.testing.assert_close(api.load(tmp_path / "same").backbone.state_dict(), model.backbone.state_dict())
    torch.testing.assert_close(api.load(tmp_path / "doubled").backbone.state_dict(), weights)


def test_an_adapter_is_trained_described_and_saved(tuned, files, tmp_path):
    folder = api.train("lora", from_weight=tuned, data_path=files / "chats.jsonl", lora_rank=2, max_steps=1)
    assert folder == (tmp_path / "out/lora").resolve()
    model = api.load(tuned, lora_weight=folder)
    adapter, base = model.lora
    assert (adapter.rank, adapter.alpha, adapter.scale, adapter.dropout, dict(adapter.head)) == (2, 4, 2, 0, {})
    assert [matrix.shape for matrix in adapter.matrices["layers.0.self_attn.q_proj"]] == [(2, 32), (32, 2)]
    assert adapter.parameters == sum(a.numel() + b.numel() for a, b in adapter.matrices.values())
    assert (base.name, base.revision) == (str(tuned.resolve()), None)
    assert isinstance(base.fingerprint, str)
    save(model, tmp_path / "copy")
    torch.testing.assert_close(api.load(tmp_path / "copy").lora[0].matrices, adapter.matrices)


def test_export_returns_the_path_that_it_wrote(tuned):
    assert api.export(tuned, verify=False).read_bytes().startswith(b"GGUF")
    assert (api.export(tuned, format="transformers") / "config.json").is_file()
