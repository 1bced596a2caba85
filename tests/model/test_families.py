"""Families that transformers runs give transformers' own results, on every fast path that they are given."""

import json
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from families import FAMILIES, GEMMA_3, OTHERS, QWEN_3_5, SIZES, WINDOW, perturbed, save_family
from kindling.dataset.corpus import read_corpus
from kindling.dataset.packing import ChatRows
from kindling.dataset.settings import SplitSettings
from kindling.device.kernels.packed import separate_attention
from kindling.model import Sampling, generate, load
from kindling.model.batching.shared_prefix import LabeledCompletion, PrefixGroup, collate_groups
from kindling.model.forward import completion_log_probs, labeled_states, next_token_loss
from kindling.model.inference.scheduler import Scheduler
from kindling.model.loading import save
from support import kindling, logits, random_ids, refusal, tokenizer

EVERY_FAMILY = pytest.mark.parametrize("name", FAMILIES | OTHERS)
RECURRENT = ("qwen3.5", "lfm2", "granite4 mamba")
OWN_ATTENTION = ("gemma2", "bloom", "mamba")
GREEDY = Sampling(temperature=0, max_new_tokens=10)
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """Return a function that gives a family's folder, and transformers' model."""

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("family")
        return folder, save_family(name, folder)

    return make


@pytest.fixture(scope="module")
def conversations(files, tmp_path_factory):
    settings = SplitSettings(data_path=(str(files / "chats.jsonl"),), system="Answer as the cat would, in a few words.")
    return read_corpus(settings, tokenizer(), "sft", tmp_path_factory.mktemp("cache")).train.sample(7)


@torch.no_grad()
def stock_greedy(stock, prompt, count):
    """Without a cache, so that the referee is the plain computation."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(stock(torch.tensor([ids]), use_cache=False).logits[0, -1, : len(tokenizer())].argmax()))
    return ids[len(prompt) :]


def gradient_error(model, stock):
    def gradients(module):
        return {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in module.named_parameters()}

    found, expected = gradients(model.backbone), gradients(stock)
    if stock.base_model_prefix != "model":  # These families' checkpoints have the module's own names and layout.
        found = model.backbone.config.to_checkpoint(found)
    assert found.keys() == expected.keys()
    difference = torch.cat([(found[name] - expected[name]).flatten() for name in expected])
    return float(difference.norm() / torch.cat([each.flatten() for each in expected.values()]).norm())


def step_errors(model, stock, conversations, share_prefix):
    """Return the relative errors of one packed step's loss and gradient, against one conversation at a time."""
    rows = ChatRows(conversations, 256, seed=0, prefix_len=share_prefix * conversations.common_prefix_len())
    assert len(rows) < len(conversations) and bool(rows.prefix_len) == share_prefix
    model.backbone.train().zero_grad()
    batch = rows.batch(range(len(rows))).to(model.runtime)
    loss = next_token_loss(model, labeled_states(model, batch).hidden, batch.labels)
    loss.backward()

    stock.zero_grad()
    expected = 0
    for record in conversations.records():
        ids, is_label = torch.tensor(record.ids), torch.tensor(list(record.loss_mask[1:])).bool()
        assert len(ids) > 3 * WINDOW
        stock_logits = stock(ids[None], use_cache=False).logits[0, :-1]
        expected += F.cross_entropy(stock_logits[is_label], ids[1:][is_label], reduction="sum")
    expected.backward()
    return abs(loss.item() / expected.item() - 1), gradient_error(model, stock)


@EVERY_FAMILY
def test_greedy_text_equals_transformers_alone_and_in_a_batch(name, family, monkeypatch):
    monkeypatch.setattr("kindling.model.inference.prefill.PREFILL_CHUNK", 16)
    folder, stock = family(name)
    model = load(folder)
    long, other = random_ids(2, 3 * WINDOW).tolist()
    prompts = [long, [30], other[:11], long]
    scheduler = Scheduler(model, max_rows=3)  # The rows end at different steps, and the last prompt joins late.
    limits = (10, 4, 7, 6)
    together = [scheduler.add(ids, GREEDY.updated(max_new_tokens=n)) for ids, n in zip(prompts, limits, strict=True)]
    while scheduler.busy:
        scheduler.step()
    begin_alike = generate(model, [long, long[:-3], long], GREEDY.updated(max_new_tokens=3))
    for completion in (*generate(model, [long], GREEDY), *together, *begin_alike):
        assert completion.ids == stock_greedy(stock, completion.prompt, len(completion.ids))


@EVERY_FAMILY
def test_a_steps_loss_and_gradient_are_those_of_its_conversations_one_at_a_time(name, family, conversations):
    folder, stock = family(name)
    model = load(folder)
    assert model.backbone.fast.packing == (name not in RECURRENT + OWN_ATTENTION)
    assert model.backbone.fast.batched_decoding == (name not in OWN_ATTENTION)
    assert model.backbone.has_linear_head == (name not in ("gemma4", "gemma2", "phi2"))
    for share_prefix in (False, True):
        model.backbone.gradient_checkpointing = share_prefix
        loss_error, gradient_error = step_errors(model, stock, conversations, share_prefix)
        assert loss_error < 1e-5 and gradient_error < 2e-4


@pytest.mark.parametrize("name", RECURRENT)
def test_forcing_packing_on_a_recurrent_family_fails_that_test(name, family, conversations):
    folder, stock = family(name)
    model = load(folder)
    assert "grouped by length" in model.backbone.describe_training()
    model.backbone.fast.packing = True
    assert step_errors(model, stock, conversations, share_prefix=False)[1] > 2e-3


def test_ignoring_the_window_or_the_soft_cap_fails_that_test(family, conversations, monkeypatch):
    folder, stock = family("gemma4")
    model = load(folder)
    model.backbone.fast.logit_scale = 1.0
    assert step_errors(model, stock, conversations, share_prefix=False)[0] > 1e-3
    model.backbone.fast.logit_scale = None
    monkeypatch.setattr("kindling.model.hf.backbone.separate_attention", lambda *given: separate_attention(*given[:2]))
    assert step_errors(model, stock, conversations, share_prefix=False)[1] > 1e-2


def test_a_leak_is_found_by_its_effect_even_if_the_model_admits_no_state(family, monkeypatch):
    monkeypatch.setattr("kindling.model.hf.runner.STATE_NAMES", ())
    fast = load(family("lfm2")[0]).backbone.fast
    assert not (fast.has_state or fast.packing or fast.batched_decoding)


def test_a_window_that_a_model_keeps_to_itself_is_found_although_it_is_longer_than_the_probe(tmp_path):
    """Llama 4 attends in chunks, which only its mask knows of."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = SIZES | {"attention_chunk_size": 20, "head_dim": 16, "num_local_experts": 2, "intermediate_size_mlp": 96}
    stock = perturbed(AutoModelForCausalLM.from_config(AutoConfig.for_model("llama4_text", **sizes)))
    stock.save_pretrained(tmp_path)
    tokenizer().save(tmp_path)
    model, ids = load(tmp_path), random_ids(1, 50)
    assert not model.backbone.fast.attention_layers
    assert torch.allclose(logits(model, ids), stock(ids).logits, atol=1e-4)


@pytest.mark.parametrize("name", ["gemma3", "lfm2", "gpt2"])
def test_completions_of_a_shared_prompt_score_as_they_do_alone(name, family):
    folder, stock = family(name)
    model = load(folder)
    prompt, *replies = (ids[:length] for ids, length in zip(random_ids(3).tolist(), (20, 24, 5), strict=True))
    groups = [PrefixGroup(prompt, [LabeledCompletion(reply, reply) for reply in replies])] * 2
    found = completion_log_probs(model, collate_groups(groups, model.runtime))
    for index, reply in enumerate(replies * 2):
        stock_logits = stock(torch.tensor([prompt + reply])).logits[0, len(prompt) :]
        expected = -F.cross_entropy(stock_logits, torch.tensor(reply), reduction="sum")
        assert found[index].item() == pytest.approx(expected.item(), rel=1e-5)


def test_long_rope_gives_each_sequence_the_frequencies_of_its_own_length(tmp_path, conversations):
    limit = int(conversations["length"].min()) + 1
    rope = LONG_ROPE | {"original_max_position_embeddings": limit}
    stock = save_family("phi3", tmp_path, rope_parameters=rope, original_max_position_embeddings=limit)
    model = load(tmp_path)
    assert max(step_errors(model, stock, conversations, share_prefix=False)) < 2e-4
    prompts = [random_ids(1, length)[0].tolist() for length in (limit - 4, 5, limit + 3)]
    for completion in generate(model, prompts, GREEDY):
        assert completion.ids == stock_greedy(stock, completion.prompt, len(completion.ids))


@pytest.mark.parametrize("name", ["gemma4", "gpt2", "mixtral", "granite4 mamba"])
def test_a_saved_model_has_the_tensors_that_transformers_saves(name, family, tmp_path):
    from transformers import AutoModelForCausalLM

    folder, stock = family(name)
    save(load(folder), tmp_path / "saved")
    kindling("export", load_from=folder, output="exported", format="transformers")
    expected = load_file(folder / "model.safetensors")
    for written in (tmp_path / "saved", tmp_path / "exported"):
        torch.testing.assert_close(load_file(written / "model.safetensors"), expected, rtol=0, atol=0)
        assert torch.equal(
            AutoModelForCausalLM.from_pretrained(written)(random_ids()).logits, stock(random_ids()).logits
        )


VISION = {
    "gemma3": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    "qwen3_5": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64},
}


@pytest.mark.parametrize(("model_type", "text"), [("gemma3", GEMMA_3), ("qwen3_5", QWEN_3_5)])
def test_the_text_model_of_a_multimodal_checkpoint_is_tuned_and_says_so(model_type, text, files, tmp_path):
    from peft import PeftModel
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config = AutoConfig.for_model(model_type, text_config=SIZES | text, vision_config=VISION[model_type])
    whole = perturbed(AutoModelForImageTextToText.from_config(config))
    whole.save_pretrained("whole")
    tokenizer().save(tmp_path / "whole")
    ids = random_ids()
    assert torch.allclose(logits(load("whole"), ids), whole(input_ids=ids).logits, atol=1e-4)

    flags = {"from_weight": "whole", "data_path": files / "chats.jsonl", "max_steps": 2, "learning_rate": 0.01}
    assert "Only the text model" in kindling("lora", **flags).err
    tuned = logits(load("lora"), ids)
    assert not torch.allclose(tuned, whole(input_ids=ids).logits, atol=1e-2)
    with_peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("whole"), "out/lora")
    assert torch.allclose(with_peft(input_ids=ids).logits, tuned, atol=1e-4)

    kindling("export", load_from="lora", output="merged", format="transformers")
    assert json.loads((tmp_path / "merged/config.json").read_text())["text_model_of"] == model_type
    assert "Only the text model" in (tmp_path / "merged/README.md").read_text()
    assert torch.allclose(AutoModelForCausalLM.from_pretrained("merged")(ids).logits, tuned, atol=1e-4)


def edit_config(folder, **changes):
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | changes))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "is an encoder, which"),
        ({"model_type": "t5"}, "is an encoder-decoder"),
        ({"model_type": "vit"}, "has no causal language model"),
        ({"use_bidirectional_attention": True}, "sees later ones"),
        ({"model_type": "gemma9"}, "pip install --upgrade transformers"),
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}, "never runs"),
        ({"model_type": None}, "model_type is missing"),
        ({"hidden_size": "wide"}, "cannot build"),
        ({"intermediate_size": 32}, "calls for floats"),
        ({"num_hidden_layers": 1, "layer_types": ["full_attention"]}, "has an unexpected tensor"),
    ],
)
def test_what_is_not_a_usable_causal_model_is_refused_with_its_own_cause(changes, words, tmp_path):
    save_family("gemma3", tmp_path / "model")
    edit_config(tmp_path / "model", **changes)
    assert words in refusal("chat", load_from="model", prompt="Hello")


def test_code_that_a_known_family_names_is_neither_run_nor_passed_on(tmp_path):
    save_family("phi3", tmp_path / "model")
    (tmp_path / "model/modeling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "modeling.Config", "AutoModelForCausalLM": "modeling.Model"}
    edit_config(tmp_path / "model", auto_map=auto_map, attn_implementation="someone/kernel")
    save(load("model"), tmp_path / "saved")
    assert not (tmp_path / "ran").exists()
    assert not {"auto_map", "attn_implementation"} & json.loads((tmp_path / "saved/config.json").read_text()).keys()


def test_a_tied_head_may_be_stored_too_but_must_not_differ(tmp_path):
    stock = save_family("gemma3", tmp_path / "model")
    file = tmp_path / "model/model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, file)
    assert torch.allclose(logits(load("model"), random_ids()), stock(random_ids()).logits, atol=1e-4)
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"] + 1}, file)
    assert "but they differ" in refusal("chat", load_from="model", prompt="Hello")


@pytest.mark.parametrize("changes", [{"attention_bias": True}, {"hidden_act": "gelu"}])
def test_an_option_that_our_transformer_lacks_goes_to_transformers(changes, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    stock = perturbed(AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES | changes)))
    stock.save_pretrained(tmp_path)
    tokenizer().save(tmp_path)
    assert torch.allclose(logits(load(tmp_path), random_ids()), stock(random_ids()).logits, atol=1e-4)
