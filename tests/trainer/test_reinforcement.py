"""GRPO, PPO and agent RL: their maths, and that they learn."""

import json
import re
from pathlib import Path
from random import Random

import pytest
import torch
from safetensors.torch import load_file

from kindling.dataset.starter import exams, judgements, questions
from kindling.eval.episodes.rewards import Scores
from kindling.model.forward import labeled_states
from kindling.text.messages import CALCULATOR
from kindling.trainer.algorithms.grpo import Grpo, GrpoSettings, cispo_loss, group_advantages
from kindling.trainer.algorithms.ppo import Ppo, clipped_value_loss, compute_gae
from kindling.trainer.loop import Loop
from kindling.trainer.rl import on_policy
from kindling.trainer.rl.on_policy import clipped_policy_loss, kl_estimate
from parrot import WITH_CALLS
from support import ROOT, exchange, interrupted, kindling, public_model, read_rows, read_run, refusal, write_rows

STAGES = pytest.mark.parametrize("stage", ["grpo", "ppo"])


def weights(folder):
    return load_file(next(folder.glob("*model.safetensors")))


def metrics(name):
    return read_rows(Path("out", name, "metrics.jsonl"))


def accuracy(name, data, **flags):
    return json.loads(kindling("eval --json", task="math", load_from=name, data_path=data, **flags).out)["score"]


def test_advantages_are_relative_to_the_group():
    found = group_advantages(torch.tensor([[1.0, 0, 0, 0], [5, 5, 5, 5]]))
    torch.testing.assert_close(found, torch.tensor([[3**0.5] + [-(3**-0.5)] * 3, [0.0] * 4]), atol=1e-3, rtol=0)


def test_the_clip_drops_only_the_gradients_that_would_go_further_and_cispo_drops_none():
    log_probs = torch.tensor([1.5, 1.25, 0.7, 1.5, 0.7]).log().requires_grad_()
    advantages = torch.tensor([1.0, 1, 1, -1, -1])
    losses, clipped = clipped_policy_loss(log_probs.exp(), advantages, 0.8, 1.28)
    assert losses.tolist() == pytest.approx([-1.28, -1.25, -0.7, 1.5, 0.8])
    assert torch.autograd.grad(losses.sum(), log_probs)[0].tolist() == pytest.approx([0, -1.25, -0.7, 1.5, 0])
    assert clipped.tolist() == [True, False, False, False, True]
    losses, _ = cispo_loss(log_probs, log_probs.exp(), advantages, 0, 1.28)
    assert torch.autograd.grad(losses.sum(), log_probs)[0].tolist() == pytest.approx([-1.28, -1.25, -0.7, 1.28, 0.7])


def test_the_clipping_flags_mean_what_they_do_in_minimind():
    assert GrpoSettings(epsilon=0.25).clip_range == (0.75, 1.25)
    assert GrpoSettings(epsilon_high=0.28).clip_range == (0.8, 1.28)
    assert (
        GrpoSettings(loss_type="cispo").clip_range
        == GrpoSettings(loss_type="cispo", epsilon_high=5).clip_range
        == (0, 5)
    )


def test_the_kl_estimate_averages_to_the_kl():
    policy, reference = torch.tensor([0.9, 0.1]), torch.tensor([0.5, 0.5])
    assert (policy * kl_estimate(policy.log(), reference.log())).sum().item() == pytest.approx(0.368064, abs=1e-6)


def test_gae_stops_at_the_last_real_token():
    rewards, real = torch.tensor([[0.0, 0, 1, 0, 0]]), torch.tensor([[1.0, 1, 1, 0, 0]])
    for values in (torch.zeros(1, 5), 9 * (1 - real)):
        assert compute_gae(rewards, values, real, 1, 0.95)[0].tolist() == pytest.approx([0.9025, 0.95, 1, 0, 0])
    halves = compute_gae(rewards, torch.full((1, 5), 0.5), real, gamma=0.9, lam=0.5)
    assert halves[0].tolist() == pytest.approx([-0.05 + 0.45 * 0.175, -0.05 + 0.45 * 0.5, 0.5, 0, 0])


def test_a_value_gains_nothing_past_its_clip():
    values, zeros = torch.tensor([0.1, 0.9, -0.5]), torch.zeros(3)
    assert clipped_value_loss(values, zeros, zeros + 1, clip=0.2).tolist() == pytest.approx([0.405, 0.32, 1.125])


@STAGES
@pytest.mark.parametrize("rank", [0, 4])
def test_the_first_ratio_is_1_and_the_first_kl_is_0(stage, rank, spaces, monkeypatch):
    """With prompts of mixed length, a temperature, and under LoRA a reference that has an adapter of its own."""
    algorithm_class = {"grpo": Grpo, "ppo": Ppo}[stage]
    ratios, loss = [], algorithm_class.loss

    def noting(algorithm, batch):
        hidden = labeled_states(algorithm.model, batch.tokens).hidden
        log_probs = algorithm.log_probs(algorithm.model, hidden, batch.tokens.labels)
        ratios.append((log_probs - batch.old_log_probs).exp())
        return loss(algorithm, batch)

    if rank:
        kindling(
            "sft",
            from_weight=spaces["from_weight"],
            data_path=spaces["data_path"],
            lora_rank=rank,
            max_steps=5,
            save_weight="first",
        )
    monkeypatch.setattr(algorithm_class, "loss", noting)
    start = {"from_weight": "first"} if rank else {}
    kindling(
        stage,
        **spaces | start,
        max_steps=2,
        temperature=0.7,
        learning_rate=0.01,
        lora_rank=rank,
        **{"beta" if stage == "grpo" else "kl_coef": 0.1},
    )
    assert (ratios[0] - 1).abs().max() < 1e-4
    first, second = (abs(row["kl"]) for row in metrics(stage))
    assert first < 1e-5 < 1e-3 < second


@STAGES
def test_micro_batch_size_does_not_change_the_gradient(stage, spaces, monkeypatch):
    gradients, accumulate = [], Loop.accumulate

    def noting(loop, *arguments):
        sums = accumulate(loop, *arguments)
        gradients.append(torch.cat([weight.grad.flatten() for weight in loop.model.backbone.parameters()]))
        return sums

    monkeypatch.setattr(Loop, "accumulate", noting)
    firsts = []
    for size, seed in ((4, 0), (1, 0), (4, 1)):
        kindling(
            stage, **spaces | {"batch_size": size}, accumulation_steps=4 // size, max_steps=1, seed=seed, overwrite=1
        )
        firsts.append(gradients[0])
        gradients.clear()
    assert (firsts[0] - firsts[1]).norm() < 1e-4 * firsts[0].norm() < 1e-3 * (firsts[0] - firsts[2]).norm()


@pytest.mark.parametrize(("stage", "rank"), [("grpo", 0), ("grpo", 4), ("ppo", 0), ("ppo", 4), ("agent", 0)])
def test_resume_is_exact(stage, rank, spaces, monkeypatch, tmp_path):
    given = (
        spaces | {"max_steps": 6, "lora_rank": rank, "mini_batch_size": 2} | ({"beta": 0.1} if stage == "grpo" else {})
    )
    kindling(stage, **given, save_weight="whole")
    assert interrupted(monkeypatch, stage, 3, **given).status == 130
    kindling(stage, from_resume=1)
    torch.testing.assert_close(weights(tmp_path / "out" / stage), weights(tmp_path / "out/whole"), rtol=0, atol=0)
    if stage == "ppo":
        one, other = (load_file(next(tmp_path.glob(f"out/{name}/checkpoints/*/critic*"))) for name in (stage, "whole"))
        torch.testing.assert_close(one, other, rtol=0, atol=0)
        assert all(weight.any() for weight in one.values())


@pytest.mark.parametrize(
    ("stage", "flags"),
    [
        ("grpo", {}),
        ("grpo", {"loss_type": "cispo", "updates_per_batch": 2, "beta": 0.01}),
        ("grpo", {"lora_rank": 8, "learning_rate": 8e-3}),
        ("ppo", {}),
    ],
)
def test_held_out_accuracy_gains_after_reloading(stage, flags, coin):
    kindling(stage, **coin | flags)
    assert accuracy(coin["from_weight"], coin["val_path"]) < 0.1 < 0.9 < accuracy(stage, coin["val_path"])
    assert {"train_reward", "reward/answer", "kl", "entropy", "clipped", "length"} <= metrics(stage)[0].keys()


@STAGES
def test_shuffled_rewards_gain_nothing(stage, coin, monkeypatch):
    score_episodes, rng = on_policy.score_episodes, Random(0)

    def shuffled_scores(*arguments):
        total = score_episodes(*arguments).total
        return Scores(rng.sample(total, len(total)), {})

    monkeypatch.setattr(on_policy, "score_episodes", shuffled_scores)
    kindling(stage, **coin)
    assert accuracy(stage, coin["val_path"]) < 0.5


def test_an_agent_learns_to_call_its_calculator(parrot, tmp_path):
    """It is first tuned to guess three times in four, and to calculate the rest."""
    ways = [exchange("multiply", "It is 24.")] * 3 + [WITH_CALLS[0]]
    chats = write_rows(tmp_path / "chats.jsonl", [{"messages": messages, "tools": [CALCULATOR]} for messages in ways])
    kindling("sft", from_weight=parrot, data_path=chats, val_fraction=0, max_steps=40, batch_size=4)
    data = write_rows(tmp_path / "asks.jsonl", [{"question": "multiply", "answer": "42"}] * 2)
    kindling("agent", data_path=data, val_path=data, max_gen_len=64, max_steps=12, learning_rate=1e-3)
    assert accuracy("full_sft", data) == 0
    rows = metrics("agent")
    assert rows[0]["train_reward"] < 0.5 < 0.8 < rows[-1]["train_reward"] <= rows[-1]["tool_use"]
    assert accuracy("agent", data) == 1


def test_a_reward_model_from_pairs_steers_ppo(coin, tmp_path):
    pairs = [
        {"prompt": row["question"], "chosen": "heads", "rejected": "tails"} for row in read_rows(coin["data_path"])
    ]
    kindling(
        "reward", from_weight=coin["from_weight"], data_path=write_rows(tmp_path / "pairs.jsonl", pairs), max_steps=20
    )
    kindling("ppo", **coin, reward_model_path="reward")
    assert {name for name in metrics("ppo")[0] if name.startswith("reward/")} == {"reward/model"}
    assert accuracy("ppo", coin["val_path"]) > 0.9


def test_a_process_reward_model_steers_grpo(coin, tmp_path):
    rows = [
        {"prompt": row["question"], "completions": [side], "labels": [side == "heads"]}
        for row in read_rows(coin["data_path"])
        for side in ("heads", "tails")
    ]
    kindling("prm", from_weight=coin["from_weight"], data_path=write_rows(tmp_path / "steps.jsonl", rows), max_steps=40)
    kindling("grpo", **coin, reward_model_path="prm")
    assert accuracy("grpo", coin["val_path"]) > 0.9


def test_the_task_in_the_manual_runs_and_learns(parrot, tmp_path):
    source, environment = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/reinforcement.md").read_text(encoding="utf-8"), re.DOTALL
    )
    (tmp_path / "short.py").write_text(source)
    chats = [{"messages": exchange("count", reply)} for reply in ["one two three " * 4] * 3 + ["pong"]]
    data = {"data_path": write_rows(tmp_path / "chats.jsonl", chats), "val_fraction": 0}
    kindling("sft", from_weight=parrot, **data, max_steps=40, batch_size=4)
    kindling("grpo", **data, reward=["short.py:brief", "format:0.5"], max_gen_len=48, max_steps=12, learning_rate=1e-3)
    replies = [
        kindling("chat", load_from=name, prompt="count", temperature=0, tools=0).out for name in ("full_sft", "grpo")
    ]
    assert [len(reply.split()) for reply in replies] == [12, 1]
    (tmp_path / "count.py").write_text(environment)
    assert json.loads(kindling("eval --json", load_from="grpo", environment="count.py:Count", limit=2).out)["n"] == 2


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ({"max_gen_len": 1}, "cut off"),
        ({"answer": "heads or tails"}, "No reply is right"),
        ({"temperature": 0.01}, "all the same"),
    ],
)
def test_without_signal_it_says_why_and_changes_nothing(flags, why, coin, tmp_path, monkeypatch):
    monkeypatch.setattr(Loop, "accumulate", lambda *_: pytest.fail("a backward pass"))
    flags = dict(flags)
    data = write_rows(tmp_path / "one.jsonl", [{"question": "Toss 1", "answer": flags.pop("answer", "heads")}])
    said = kindling("grpo", **coin | {"data_path": data, "max_steps": 3, "temperature": 0.7} | flags).err
    assert re.search(f"No signal for 3 steps.*{why}", said)
    torch.testing.assert_close(weights(tmp_path / "out/grpo"), weights(coin["from_weight"]), rtol=0, atol=0)


def test_a_reward_that_tells_only_prompts_apart_is_no_signal(coin, tmp_path):
    (tmp_path / "mine.py").write_text("def size(prompt):\n    return len(prompt)\n")
    rows = [{"question": question, "answer": "heads"} for question in ("Toss 1", "Toss 22")]
    flags = {"data_path": write_rows(tmp_path / "two.jsonl", rows), "reward": "mine.py:size"}
    assert "not between replies" in kindling("grpo", **coin | flags | {"max_steps": 3}).err


def test_ppo_with_one_episode_to_a_step_says_why_it_cannot_learn(spaces):
    assert "one episode" in kindling("ppo", **spaces | {"batch_size": 1, "num_generations": 1, "max_steps": 3}).err


def test_the_kl_is_measured_at_steps_that_are_logged(spaces):
    kindling("grpo", **spaces | {"log_interval": 4, "max_steps": 13})
    assert [row["step"] for row in metrics("grpo") if "kl" in row] == [1, 12]


def test_a_reward_that_fails_saves_the_run_which_goes_on_once_it_is_mended(spaces, tmp_path):
    mine, sound = tmp_path / "mine.py", "def spaces(reply):\n    return reply.count(' ')\n"
    flags = spaces | {"reward": "mine.py:spaces", "max_steps": 5, "val_fraction": 0}
    mine.write_text("calls = iter(range(40))\n" + sound.replace("return", "return 0 * next(calls) +"))
    assert "mine.py:spaces raised StopIteration" in refusal("grpo", **flags)
    mine.write_text(sound)
    assert "Resuming from step 2" in kindling("grpo", from_resume=1).err
    kindling("grpo", **flags, save_weight="whole")
    torch.testing.assert_close(weights(tmp_path / "out/grpo"), weights(tmp_path / "out/whole"), rtol=0, atol=0)


def test_miniminds_agent_rows_are_read_and_those_that_cannot_be_used_are_counted(parrot, tmp_path):
    def row(question, tool, answers):
        schema = CALCULATOR | {"function": CALCULATOR["function"] | {"name": tool}}
        system = {"role": "system", "content": "", "tools": json.dumps([schema])}
        return {"conversations": [system, *exchange(question, "")], "gt": answers}

    rows = [row("multiply", "calculate_math", ["42"]), row("Rain?", "get_current_weather", ["yes"])]
    rows += [row("so long " * 300, "calculate_math", ["1"]), row("Hi", "calculate_math", [])]
    flags = {"from_weight": parrot, "data_path": write_rows(tmp_path / "agent_rl.jsonl", rows), "max_steps": 1}
    flags |= {"max_seq_len": 400, "max_gen_len": 8, "num_generations": 2, "loss_type": "cispo", "epsilon_high": 5.0}
    said = kindling("agent", **flags, beta=0.1, thinking_ratio=0.5).err
    assert all(f"1 skipped for having {what}" in said for what in ("a tool that", "a prompt of over 400", "no answer"))
    (tmp_path / "tools.py").write_text('def get_current_weather(city: str) -> str:\n    "Weather."\n    return "yes"\n')
    assert "Data: 2 prompts" in kindling("agent", **flags, tools_file="tools.py", val_fraction=0, overwrite=1).err


@pytest.fixture(scope="module")
def trained_with(spaces, tmp_path_factory):
    def train(stage, **changes):
        folder = tmp_path_factory.mktemp("run")
        twice = {"updates_per_batch": 2} if stage == "grpo" else {"early_stop_kl": 100}
        kindling(stage, **spaces | twice | {"max_steps": 2, "learning_rate": 0.02} | changes, save_dir=folder)
        return (folder / stage / "model.safetensors").read_bytes()

    usual = {stage: train(stage) for stage in ("grpo", "ppo")}
    assert train("ppo") == usual["ppo"]
    return lambda stage, **changes: train(stage, **changes) != usual[stage]


SHARED = {
    "num_generations": 3,
    "max_gen_len": 5,
    "temperature": 0.5,
    "thinking_ratio": 1,
    "tools": 1,
    "mini_batch_size": 1,
}
OWN = {
    "grpo": SHARED | {"beta": 1, "loss_type": "cispo", "epsilon": 0.01, "epsilon_high": 0.01, "updates_per_batch": 1},
    "ppo": {"clip_epsilon": 0.01, "cliprange_value": 1e-4, "vf_coef": 5, "critic_learning_rate": 0.1, "kl_coef": 1}
    | {"gamma": 0.5, "lam": 0.5, "ppo_update_iters": 1, "mini_batch_size": 2},
}


@pytest.mark.parametrize(("stage", "name"), [(stage, name) for stage, changes in OWN.items() for name in changes])
def test_a_setting_changes_the_run(stage, name, trained_with):
    assert trained_with(stage, **{name: OWN[stage][name]})


def test_ppo_stops_a_steps_updates_once_the_policy_has_moved_too_far(spaces):
    tokens = []
    for limit in (1e-6, 100):
        kindling("ppo", **spaces, max_steps=1, ppo_update_iters=5, early_stop_kl=limit, learning_rate=0.01, overwrite=1)
        tokens.append(metrics("ppo")[0]["tokens"])
    assert tokens[0] / tokens[1] == pytest.approx(1 / 5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"num_generations": 1}, "at least 2"),
        ({"loss_type": "cispo", "epsilon_high": 0.28}, "the largest ratio itself"),
        ({"epsilon_high": 5}, "Add --loss_type cispo"),
        ({"lora_rank": 4, "lora_dropout": 0.1}, "--lora_dropout"),
        ({"from_weight": "none"}, "--from_weight"),
        ({"max_seq_len": 2}, "a prompt of over 2 tokens"),
        ({"reward": ["answer", "length:0.1"]}, "no answer to check"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(flags, message, spaces):
    assert message in refusal("grpo", **spaces | flags)


def test_thinking_is_refused_where_the_template_cannot_open_it(spaces):
    assert "no way to open" in refusal("grpo", **spaces | {"from_weight": public_model()}, thinking_ratio=0.5)


@pytest.mark.parametrize(
    ("kind", "exam"), [(questions.question_before_text, exams.readings), (questions.calculation, exams.calculations)]
)
def test_the_starter_tasks_hold_out_prompts_that_they_never_train_on(kind, exam):
    rng = Random(0)
    trained, held = (
        {judgements.problem(rng, kind)["question"] for _ in range(5000)},
        {row["question"] for row in exam(rng)},
    )
    assert len(held) == 200
    assert not trained & held


@pytest.mark.parametrize("stage", ["grpo", "ppo", "agent"])
def test_with_no_data_a_stage_runs_on_its_starter_task(stage, tuned, little_starter_data, monkeypatch, tmp_path):
    monkeypatch.setattr(exams, "EVAL_SET_SIZE", 4)
    said = kindling(stage, from_weight=tuned, max_steps=1, max_gen_len=4, batch_size=2).err
    assert "100 prompts; 4 held out" in said
    assert read_run(tmp_path / "out" / stage)["after"].keys() == {"accuracy", "reward"}
