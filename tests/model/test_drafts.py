from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from families import save_family
from kindling.chat.structured import text_grammar
from kindling.model import Sampling, load
from kindling.model.inference.completion import TokenOptions
from kindling.model.inference.constraints import ConstraintFailed, Grammar
from kindling.model.inference.drafts import _continuation, draft
from kindling.model.inference.scheduler import Scheduler
from kindling.model.loading import save
from kindling.model.lora import attach, new_adapter, swapped_adapter
from kindling.model.runner import ModelRunner
from kindling.model.x86_runner import X86Runner
from support import on_x86, random_model, tokenizer

pytestmark = on_x86
WIDE = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 64}
SHAPES = {"norms": WIDE, "biases": WIDE | {"model_type": "qwen2", "head_dim": 24, "tie_word_embeddings": False}}
GREEDY = Sampling(temperature=0, max_new_tokens=40)
FEW = TokenOptions(logit_bias=dict.fromkeys([40, 41, 42], 30.0), top_log_probs=2)  # So that replies repeat themselves.


def loaded(tmp_path, shape=WIDE, quantize=None):
    save(random_model(**shape), tmp_path / "model")
    return load(tmp_path / "model", quantize=quantize)


def run(model, prompts, sampling, options, use_drafts):
    scheduler = Scheduler(model, record_log_probs=True, use_drafts=use_drafts)
    replies = [scheduler.add(prompt, sampling, index, options=options) for index, prompt in enumerate(prompts)]
    steps = 0
    while scheduler.busy:
        scheduler.step()
        steps += 1
    return replies, steps


def steps_saved(model, prompts, sampling, options=FEW):
    (found, steps), (expected, plain_steps) = (run(model, prompts, sampling, options, on) for on in (True, False))
    for one, other in zip(found, expected, strict=True):
        assert (one.ids, one.text, one.finish) == (other.ids, other.text, other.finish)
        assert one.log_probs == pytest.approx(other.log_probs, abs=1e-3) and len(one.scored) == len(other.scored)
    return 1 - steps / plain_steps


@pytest.mark.parametrize(
    ("ids", "guess"),
    [
        ([], []),
        ([1], []),
        ([1, 2], []),
        ([1, 2, 3, 4, 5, 1], [2, 3, 4]),
        ([7, 1, 2, 8, 1, 3, 7, 1], [2, 8, 1, 3, 7, 1]),
        ([1, 1], [1, 1, 1]),
    ],
)
def test_a_draft_continues_the_longest_earlier_match(ids, guess):
    assert _continuation(ids) == guess


@pytest.mark.parametrize("prompts", [[[5, 6, 7]], [[5], [40, 41, 42, 40]]])
@pytest.mark.parametrize(
    "sampling", [GREEDY, replace(GREEDY, temperature=1, seed=3, frequency_penalty=0.1, repetition_penalty=1.1)]
)
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_drafts_save_steps_and_change_no_token(quantize, sampling, prompts, tmp_path):
    assert steps_saved(loaded(tmp_path, quantize=quantize), prompts, sampling) > 0.1


@pytest.mark.parametrize(
    ("family", "can_draft"), [("gpt2", True), ("gemma3", True), ("mamba", False), ("mixtral", False)]
)
def test_another_family_drafts_if_its_cache_can_be_rewound(family, can_draft, tmp_path):
    save_family(family, tmp_path / "model")
    assert (steps_saved(load("model"), [[5, 6, 7]], replace(GREEDY, max_new_tokens=20)) > 0) == can_draft


def test_a_draft_ends_at_a_stop_string_and_at_the_context(tmp_path):
    model = loaded(tmp_path, WIDE | {"max_position_embeddings": 32})
    only = TokenOptions(logit_bias={40: 100.0})
    assert steps_saved(model, [[40] * 8], GREEDY, only) > 0.5
    assert steps_saved(model, [[40] * 8], GREEDY, replace(only, stop=[model.tokenizer.decode([40] * 4)])) > 0.5


def test_tokens_that_a_schema_forces_take_no_step_of_their_own(tmp_path):
    model = loaded(tmp_path)
    schema = {"enum": ["a quick brown fox jumps over it", "why do zebras munch"]}
    assert steps_saved(model, [[5, 6, 7]], GREEDY, TokenOptions(text_grammar(model.tokenizer, schema))) > 0.6


def test_the_usual_spacing_of_json_is_guessed_before_a_reply_has_shown_it():
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    grammar, ids = text_grammar(tokenizer(), schema).start(), tokenizer().encode('{"name":')
    for token in ids:
        grammar.advance(token)
    assert tokenizer().decode(draft(Mock(prompt=[5], ids=ids, constraint=grammar), 4)).startswith(' "')
    grammar.example = []
    assert not draft(Mock(prompt=[5], ids=ids, constraint=grammar), 4)


def test_a_grammar_that_fails_inside_a_draft_costs_the_others_nothing(tmp_path, monkeypatch):
    model, allowed = loaded(tmp_path), Grammar.allowed_tokens
    only, two = TokenOptions(logit_bias={40: 100.0}), replace(GREEDY, max_new_tokens=2)
    scheduler = Scheduler(model)
    failing = scheduler.add(
        [5, 6], GREEDY, options=TokenOptions(text_grammar(model.tokenizer, {"const": "zebras munch"}))
    )
    other = scheduler.add([40] * 8, two, options=only)

    def fail(grammar):
        if len(failing.ids) == 2:
            raise ConstraintFailed(grammar, "too much work")
        return allowed(grammar)

    monkeypatch.setattr(Grammar, "allowed_tokens", fail)
    assert other in scheduler.step() and other.ids == [40, 40] and scheduler.running == [failing]
    with pytest.raises(ConstraintFailed):
        scheduler.step()


@pytest.mark.parametrize("prefix", [0, 3])
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_x86_kernel_is_the_transformer(shape, quantize, prefix, tmp_path, monkeypatch):
    model = loaded(tmp_path, SHAPES[shape] | {"num_attention_heads": 4, "num_key_value_heads": 2}, quantize)
    adapter = new_adapter(model.backbone.config, ["layers.0.self_attn.o_proj", "layers.1.mlp.down_proj"], 8, 16, 0, 0)
    adapter = attach(model.backbone, adapter)
    fast, plain = runners = [kind(model.backbone, model.runtime, 500) for kind in (X86Runner, ModelRunner)]
    for _, b in adapter.matrices.values():
        b.data = torch.randn_like(b) / 10  # As in training, it changes after the runner is made.
    for runner in runners:
        if prefix:
            runner.share_prefix([1, 2, 3], 2)
        runner.prefill([0, 1], [[5, 6, 7, 8], [9]], [prefix, prefix])
    monkeypatch.setattr(fast, "_read_runs", None)
    for step in range(4):  # The cache grows on the way.
        runs, starts = [[10 + step], [20, 21, 22 + step]], [prefix + 4 + step, prefix + 1 + 3 * step]
        found = fast.decode_runs(runs, starts)
        torch.testing.assert_close(found, plain.decode_runs(runs, starts), atol=2e-3, rtol=1e-3)
    assert torch.equal(fast.decode_runs(runs[:1], starts[:1])[0], found[0]) or not quantize
    with swapped_adapter(adapter, None):
        assert not torch.allclose(fast.decode_runs(runs, starts), found, atol=0.01)
