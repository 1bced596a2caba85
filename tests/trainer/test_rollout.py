"""Sampling episodes, and their rewards."""

import math
from dataclasses import replace

import pytest
import torch

from kindling.base.errors import UserError
from kindling.chat.conversation import Assistant
from kindling.chat.tools import Toolbox, calculate_math
from kindling.dataset.records import Problem
from kindling.device.kernels.cross_entropy import IGNORED
from kindling.device.kernels.linear import Embedding
from kindling.eval.episodes.episode import Episode, RolloutRequest, sample_episodes
from kindling.eval.episodes.rewards import choose_rewards, is_correct, is_well_formed
from kindling.eval.episodes.user_code import EpisodeFailed
from kindling.eval.reward_model import RewardModel, score_replies
from kindling.model import Sampling, load
from kindling.model.forward import completion_log_probs, forward_in_batches
from kindling.model.inference.sampling import sampled_log_probs
from kindling.model.inference.scheduler import Scheduler
from kindling.model.loading import save
from kindling.trainer.rl.rollout import to_prefix_group
from support import CPU, exchange, random_model, tokenizer, with_capabilities

FREELY = Sampling(temperature=1, top_p=1, max_new_tokens=12, seed=0)


def sample(model, questions, samples, sampling=FREELY, tools=(), rows=64, **options):
    assistant = Assistant(model, sampling, Toolbox(tools), **options)
    requests = [
        RolloutRequest(Problem(exchange(text), ["42"]), assistant, number) for number, text in enumerate(questions)
    ]
    return sample_episodes(Scheduler(model, rows, record_log_probs=True), requests, samples)


def episode(reply, finished=True, answer="12", before=()):
    messages = [*before, {"role": "assistant", "content": reply}]
    return Episode(Problem(exchange("How many?"), [answer]), [1], [2, 3], [True] * 2, [0.0] * 2, messages, finished)


@pytest.fixture
def passes(monkeypatch):
    """The shape of the ids in every forward pass. Without the x86 kernels, rows are kept apart and none drafts."""
    with_capabilities(monkeypatch, x86_kernels=False)
    shapes, forward = [], Embedding.forward
    monkeypatch.setattr(
        Embedding,
        "forward",
        lambda self, ids: shapes.append(ids.view(len(ids), -1).shape) or forward(self, ids),
    )
    return shapes


def test_the_samplers_log_probability_has_the_temperature_in_it():
    found = sampled_log_probs(torch.tensor([[2.0, 0.0]]), torch.tensor([0]), temperature=0.5)
    assert found.item() == pytest.approx(-0.018150, abs=1e-6)


def test_a_group_does_not_share_its_first_token():
    model = random_model()
    model.backbone.embed_tokens.weight.data.zero_()  # Every token is then as likely as any other.
    (group,) = sample(model, ["Hi"], 64)
    assert len({episode.completion_ids[0] for episode in group}) > 50
    assert group[0].log_probs[0] == pytest.approx(-math.log(len(model.tokenizer)))


def test_an_episode_does_not_depend_on_the_batch():
    model, questions = random_model(), ["Hi", "A much longer question than that one", "Why?"]
    together, in_turns = (
        [e.completion_ids for group in sample(model, questions, 3, rows=rows) for e in group] for rows in (64, 2)
    )
    assert together == in_turns
    assert len(set(map(tuple, together))) == 9


def test_a_groups_prompt_is_computed_once_in_sampling_and_in_training(passes):
    (group,) = sample(random_model(), ["Once upon a time there was a fox"], 8)
    sampled = sum(len(episode.completion_ids) for episode in group)
    assert (
        sum(shape.numel() for shape in passes)
        == len(group[0].prompt_ids) - 1 + sampled
        == to_prefix_group(group).num_tokens
    )


def test_training_is_on_the_sampled_ids_even_where_their_text_would_be_split_otherwise():
    model = random_model()
    (group,) = sample(model, ["Hi"], 8)
    assert any(model.tokenizer.encode(model.tokenizer.decode(e.completion_ids)) != e.completion_ids for e in group)
    assert [list(completion.labels) for completion in to_prefix_group(group).completions] == [
        episode.completion_ids for episode in group
    ]


def test_a_tools_result_is_context_that_goes_on_in_the_same_cache_and_is_never_a_label(parrot, passes):
    model, greedy = load(parrot), Sampling(temperature=0, max_new_tokens=80)
    (called,), (plain,) = sample(model, ["multiply", "ping"], 1, greedy, [calculate_math])
    assert (called.reply, called.used_tools, is_correct(called), plain.used_tools) == ("It is 42.", True, True, False)
    assert [shape[0] for shape in passes if shape[1] == 1][-1] == 1  # The finished row has left.
    assert sum(shape[1] > 1 for shape in passes) == 2  # Both prompts together, and then the result,
    assert max(shape[1] for shape in passes[1:]) == called.loss_mask.count(False)  # with nothing before it read again.
    group = to_prefix_group([called])
    labeled = model.tokenizer.decode(label for label in group.completions[0].labels if label != IGNORED)
    assert labeled.endswith("</tool_call>It is 42.")
    assert "42" in model.tokenizer.decode(
        token for token, chosen in zip(called.completion_ids, called.loss_mask, strict=True) if not chosen
    )
    assert forward_in_batches(model, [group], completion_log_probs).item() == pytest.approx(
        sum(called.log_probs), abs=1e-4
    )


def test_limits_end_an_episode_without_finishing_it(parrot):
    model, greedy = load(parrot), Sampling(temperature=0, max_new_tokens=80)
    ((endless,),) = sample(model, ["forever"], 1, greedy, [calculate_math], max_turns=3)
    ((cut,),) = sample(model, ["count"], 1, Sampling(temperature=0, max_new_tokens=2))
    assert (len(endless.replies), endless.finished, cut.finished) == (3, False, False)
    assert not is_correct(episode("12", finished=False))


@pytest.mark.parametrize("reply", ["", "1", "112", "-12", "12.5", "11 or 12 or 13", "12", "12.0"])
def test_the_answer_reward_cannot_be_gamed(reply):
    assert is_correct(episode(reply)) == (reply in ("12", "12.0"))


def test_the_format_reward():
    failed = [{"role": "assistant", "content": ""}, {"role": "tool", "content": "Error: there is no tool 'x'"}]
    bad = [episode(" "), episode("Yes", finished=False), episode("a </think> b"), episode("Yes", before=failed)]
    assert [*map(is_well_formed, [episode("Yes"), *bad])] == [True, False, False, False, False]
    calls = ["<tool_call>{}</tool_call>", "<tool_call>{}"]
    assert [is_well_formed(replace(episode("Yes"), raw_replies=[call, "Yes"])) for call in calls] == [True, False]


def test_rewards_are_named_weighted_and_given_what_they_ask_for(tmp_path):
    (tmp_path / "my: rewards.py").write_text(
        "def mine(answers, reply, prompt, messages, finished, bonus=100):\n"
        "    messages.clear()\n"
        "    return (prompt, reply, answers, finished) == ('How many?', 'Ten', ['12'], True) and bonus\n"
    )
    rewards, ten = (
        choose_rewards(["answer", "length:0.5", "my: rewards.py:mine:-2"], None, max_gen_len=8),
        episode("Ten"),
    )
    assert [(reward.name, reward.weight, *reward.score([ten], CPU)) for reward in rewards] == [
        ("answer", 1, 0),
        ("length", 0.5, -0.25),
        ("mine", -2, 100),
    ]
    assert ten.reply == "Ten"


@pytest.mark.parametrize("body", ["1 / 0", "float('nan')", "float('inf')", "'1'", "[1, 2]", "__import__('sys').exit()"])
def test_a_reward_that_fails_is_named_with_its_episode(body, tmp_path):
    (tmp_path / "r.py").write_text(f"def broken(reply):\n    return {body}\n")
    with pytest.raises(EpisodeFailed, match=r"(?s)r\.py:broken (raised|returned).*How many\? ▸ Seven"):
        choose_rewards(["r.py:broken"], None, 8)[0].score([episode("Seven")], CPU)


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["anwser"], "Did you mean answer"),
        (["model"], "--reward_model_path"),
        (["length", "length:2"], "twice"),
        (["absent.py:f"], "not a Python file"),
        (["r.py:absent"], "It has: f"),
        (["r.py:f"], "asks for completion"),
    ],
)
def test_a_reward_that_cannot_work_is_refused(specs, message, tmp_path):
    (tmp_path / "r.py").write_text("def f(completion):\n    return 1\n")
    with pytest.raises(UserError, match=message):
        choose_rewards(specs, None, 8)


def test_a_function_of_the_users_does_not_pass_for_a_built_in_reward(tmp_path):
    (tmp_path / "r.py").write_text("def answer():\n    return 1\n")
    assert [reward.name for reward in choose_rewards(["answer", "r.py:answer"], None, 8)] == ["answer", "r.py:answer"]


def test_two_files_may_have_a_function_of_one_name(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.py").write_text("def score():\n    return 1\n")
    assert [reward.name for reward in choose_rewards(["a.py:score", "b.py:score:2"], None, 8)] == [
        "a.py:score",
        "b.py:score",
    ]


def test_a_reward_model_that_fails_is_named_with_its_episode(tmp_path, monkeypatch):
    save(random_model(task="reward"), tmp_path / "judge")
    monkeypatch.setattr(
        RewardModel, "score", lambda _, replies, runtime: [1 / (reply != "Seven") for _, reply in replies]
    )
    (reward,) = choose_rewards(["model"], RewardModel("judge", tmp_path), 8)
    with pytest.raises(EpisodeFailed, match=r"(?s)judge raised ZeroDivisionError.*▸ Seven"):
        reward.score([episode("Six"), episode("Seven")], CPU)


def test_a_reward_model_scores_a_reply_the_same_alone_in_a_batch_and_in_transformers(tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    judge = random_model(task="reward")
    save(judge, tmp_path)
    replies = [(exchange("Hi"), text) for text in ("", "Yes", "Yes", "Yes, and much more")] + [(exchange("Why?"), "No")]
    together = score_replies(judge, replies)
    assert together == pytest.approx([score_replies(judge, [reply])[0] for reply in replies], abs=1e-5)
    stock, spelling = (
        AutoModelForSequenceClassification.from_pretrained(tmp_path),
        AutoTokenizer.from_pretrained(tmp_path),
    )
    ids = spelling.apply_chat_template(exchange("Hi", "Yes, and much more"), return_tensors="pt")
    assert stock(**ids).logits.item() == pytest.approx(together[3], abs=1e-4)
    assert abs(together[3] - together[1]) > 1e-2


@pytest.mark.parametrize("labels", [1, 2])
def test_a_classifier_of_another_architecture_is_run_by_transformers(labels, tmp_path):
    from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    stock = BertForSequenceClassification(
        BertConfig(vocab_size=512, num_labels=labels, initializer_range=1.0, **shape)
    ).eval()
    stock.save_pretrained(tmp_path / "bert")
    tokenizer().save(tmp_path / "ours")
    spelling = AutoTokenizer.from_pretrained(tmp_path / "ours")
    spelling.chat_template = None
    spelling.save_pretrained(tmp_path / "bert")
    judge = RewardModel("bert", tmp_path)
    logits = (
        stock(**AutoTokenizer.from_pretrained(tmp_path / "bert")("Hi", "Yes", return_tensors="pt")).logits[0].tolist()
    )
    found = judge.score([(exchange("Hi"), "Yes"), (exchange("Hi"), "A much longer reply")], CPU)
    assert found[0] == pytest.approx(logits[0] if labels == 1 else logits[1] - logits[0], abs=1e-3)


def test_a_llama_with_two_labels_is_run_by_transformers_and_known_by_its_weights(tmp_path):
    from transformers import LlamaConfig, LlamaForSequenceClassification

    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    tokenizer().save(tmp_path / "llama")
    found = []
    for _ in range(2):
        LlamaForSequenceClassification(LlamaConfig(vocab_size=512, **shape)).save_pretrained(tmp_path / "llama")
        judge = RewardModel("llama", tmp_path)
        found += [judge.fingerprint, *judge.score([(exchange("Hi"), "Yes")], CPU)]
    assert len(set(found)) == 4


def test_a_reward_model_that_needs_its_own_code_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "internlm2", "auto_map": {"AutoModel": "code.Model"}}')
    (tmp_path / "code.py").write_text("open('ran', 'w')")
    with pytest.raises(UserError, match=r"needs code of its own.*Skywork"):
        RewardModel(str(tmp_path), tmp_path)
    assert not (tmp_path / "ran").exists()
