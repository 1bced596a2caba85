"""Environments, and rewards that read the data's columns, in training and in `kindling eval`."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from kindling.chat.conversation import Assistant
from kindling.dataset.records import Problem
from kindling.device.distributed.world import SINGLE_PROCESS
from kindling.eval.episodes.constraints import RULES, Constraints
from kindling.eval.episodes.environment import Environment
from kindling.eval.episodes.episode import Episode, RolloutRequest, sample_episodes
from kindling.eval.episodes.guessing import NUMBERS, Guessing
from kindling.eval.episodes.rewards import choose_rewards, score_episodes
from kindling.eval.episodes.user_code import EpisodeFailed
from kindling.model import Sampling, load
from kindling.model.forward import completion_log_probs, forward_in_batches
from kindling.model.inference.scheduler import Scheduler
from kindling.text.renderer import Renderer
from kindling.trainer.rl.rollout import ScoredGroup, to_prefix_group
from kindling.trainer.rl.signal import SignalWatcher
from support import CPU, exchange, interrupted, kindling, read_rows, read_run, refusal, write_rows

TOSSES = """
import itertools, random
counter = itertools.count()

class Tosses:
    def reset(self):
        self.left, self.number = 2, random.randrange(80)
        return f"Toss {self.number}"

    def step(self, reply):
        self.left -= 1
        return f"Toss {self.number}", (reply == "heads") / 2, not self.left

class Unlike(Tosses):
    def reset(self):
        return super().reset() + "1" * (next(counter) % 3)

class Called(Tosses):
    def reset(self, side, number):
        self.side = side
        return f"Toss {number}"

    def step(self, reply):
        return "", reply == self.side, True
"""


@pytest.fixture
def tosses(coin):
    Path("tosses.py").write_text(TOSSES)
    flags = {name: value for name, value in coin.items() if name not in ("data_path", "val_path")}
    return flags | {"environment": "tosses.py:Tosses", "val_fraction": 0.03}


def measured(model, **flags):
    return json.loads(kindling("eval --json", load_from=model, **flags).out)


def play(model, spec, group_size=6):
    environment, problem = Environment(spec), Problem([], [])
    environment.use_columns([problem])
    assistant = Assistant(model, Sampling(temperature=1, top_p=1, max_new_tokens=10, seed=0))
    scheduler = Scheduler(model, record_log_probs=True)
    return sample_episodes(scheduler, [RolloutRequest(problem, assistant, 0, environment, 7)], group_size)[0]


@pytest.mark.parametrize("stage", ["grpo", "ppo"])
def test_a_game_of_two_turns_is_learned_with_no_data(stage, tosses):
    said = kindling(stage, **tosses).err
    flags = {"environment": tosses["environment"], "limit": 30}
    before, after = measured(tosses["from_weight"], **flags), measured(stage, **flags, output="played.jsonl")
    assert before["score"] < 0.1 and after["solved"] > 0.9 and after["turns"] == 2
    assert read_run(Path("out", stage))["verdict"]["outcome"] == "improved" and "starter data" not in said
    assert read_run(Path("out", stage))["settings"]["max_turns"] == 32
    assert "Signal: the replies' rewards differ for" in said
    assert read_rows(Path("played.jsonl"))[0]["episode"].startswith("heads (gets Toss ")


@pytest.mark.parametrize(("name", "beginnings"), [("Tosses", 1), ("Unlike", 3)])
def test_every_turn_is_trained_on_the_ids_and_in_the_context_that_it_was_sampled_in(name, beginnings, tosses):
    model = load(tosses["from_weight"], "cpu")
    episodes = play(model, f"tosses.py:{name}")
    assert len({tuple(episode.prompt_ids) for episode in episodes}) == beginnings
    assert len({id(episode.environment) for episode in episodes}) == len(episodes)
    trained = forward_in_batches(model, [to_prefix_group(episodes)], completion_log_probs)
    assert trained.tolist() == pytest.approx([sum(episode.log_probs) for episode in episodes], abs=1e-3)
    whole = next(episode for episode in episodes if episode.finished and set(episode.replies) <= {"heads", "tails"})
    second_prompt = Renderer(model.tokenizer).prompt([*whole.problem.prompt, *whole.messages[:2]])
    assert (whole.prompt_ids + whole.completion_ids)[: len(second_prompt)] == second_prompt


def test_a_later_turn_reads_only_what_is_new(tosses, monkeypatch):
    model, read = load(tosses["from_weight"], "cpu"), []
    prefill = model.runner_class.prefill
    monkeypatch.setattr(
        model.runner_class, "prefill", lambda *given: read.append(sum(map(len, given[2]))) or prefill(*given)
    )
    (episode,) = play(model, "tosses.py:Tosses", group_size=1)
    assert len(episode.replies) == 2 and sum(read) <= len(episode.prompt_ids) + episode.loss_mask.count(False)


def test_resume_is_exact_in_an_environment_that_draws_from_the_global_generator(tosses, monkeypatch):
    flags = tosses | {"max_steps": 4, "tools": 1}
    kindling("grpo", **flags, save_weight="whole")
    assert interrupted(monkeypatch, "grpo", 2, **flags).status == 130
    kindling("grpo", from_resume=1)
    resumed, whole = (load_file(f"out/{name}/model.safetensors") for name in ("grpo", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_rows_with_no_prompt_give_an_environment_its_columns(tosses):
    rows = write_rows(Path("rows.jsonl"), [{"Side": "tails", "number": number} for number in range(40)])
    flags = {"environment": "tosses.py:Called", "data_path": rows}
    assert "36 prompts; 4 held out" in kindling("grpo", **tosses | flags | {"max_steps": 1, "val_fraction": 0.1}).err
    found = measured("grpo", **flags)
    assert (found["score"], found["trained_on"]) == (1, 36)
    assert "asks for side" in refusal("grpo", **tosses | {"environment": "tosses.py:Called", "overwrite": 1})


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("1 / 0", "raised ZeroDivisionError"),
        ('"Toss 1", 0, False', "had not ended its episode"),
        ('"", None, True', "returned None, which is not a usable number"),
        ('"", float("nan"), True', "returned nan"),
        ("1.0", "not (observation, reward, done)"),
        ("None, 0, False", "which is not text"),
    ],
)
def test_a_failing_environment_leaves_a_checkpoint_and_names_the_episode(result, message, tosses):
    broken = f"""
class Broken(Tosses):
    def reset(self):
        self.is_broken = next(counter) > 17  # A trial, a sample to show and the first step come before.
        return super().reset()

    def step(self, reply):
        return ({result}) if self.is_broken else super().step(reply)
"""
    Path("tosses.py").write_text(TOSSES + broken)
    flags = tosses | {"environment": "tosses.py:Broken", "val_fraction": 0, "num_generations": 2, "max_turns": 3}
    said = refusal("grpo", **flags | {"max_steps": 3})
    assert message in said and "The episode: (seed " in said and "(sees Toss " in said
    Path("tosses.py").write_text(TOSSES + "\nBroken = Tosses\n")
    assert "Resuming from step 1" in kindling("grpo", from_resume=1).err


def test_trls_placeholder_prompt_keeps_its_system_message_and_its_answer(tosses):
    Path("told.py").write_text(
        "class Told:\n    def reset(self):\n        return 'Toss 1'\n"
        "def seen(messages, answers):\n"
        "    return [turn['content'] for turn in messages[:2]] == ['Hm', 'Toss 1'] and answers == ['x']"
    )
    prompt = [{"role": "system", "content": "Hm"}, {"role": "user", "content": ""}]
    rows = write_rows(Path("rows.jsonl"), [{"prompt": prompt, "answer": "x"}])
    assert (
        measured(tosses["from_weight"], environment="told.py:Told", data_path=rows, reward="told.py:seen")["score"] == 1
    )


def test_a_class_in_trls_form_has_its_methods_called_as_tools(parrot):
    Path("desk.py").write_text('''
class Desk:
    def reset(self, **kwargs):
        self.calls, self.bonus = 0, kwargs["bonus"]

    def calculate_math(self, expression: str) -> float:
        """Calculate a mathematical expression."""
        self.calls += 1
        return 42

    def get_reward(self) -> float:
        return self.calls * self.bonus

def count(environments, **kwargs):
    return [100 * each.calls for each in environments]
''')
    rows = write_rows(Path("rows.jsonl"), [{"prompt": "multiply", "bonus": 3}, {"prompt": "multiply", "bonus": 5}])
    flags = {"environment": "desk.py:Desk", "data_path": rows, "reward": "desk.py:count"}
    found = measured(parrot, **flags)
    assert (found["reward/environment"], found["reward/count"], found["score"], found["turns"]) == (4, 100, 104, 2)
    kindling("agent", from_weight=parrot, **flags, max_steps=1, num_generations=2, val_fraction=0, max_gen_len=64)
    assert read_rows(Path("out/agent/metrics.jsonl"))[0]["reward/environment"] > 0


def test_the_constraints_pay_in_full_only_for_a_reply_that_is_right_and_obeys():
    obedient = ["In Paris.", "it is paris", "PARIS", "Paris", '"Paris"', "Answer: Paris"]
    for rule, reply in zip(RULES, obedient, strict=True):
        task = Constraints()
        seed = next(seed for seed in range(99) if rule in task.reset("Where is the Louvre?", ["Paris"], seed))
        wrong = reply.replace("aris", "isa").replace("ARIS", "ISA")
        rewards = [task.step(text)[1] for text in (reply, wrong, "The Louvre is in Paris, of course.")]
        assert rewards[0] == 1 and rewards[1] == 0 and 0.25 <= rewards[2] < 0.5, seed
        assert [task.step(text)[1] for text in ("", "c", '"')] == [0, 0, 0]


def test_the_constraints_do_not_take_an_echo_of_the_passage_for_an_answer():
    passage, task = (
        "Many painters from all over the world have long wished to see their work hang in Paris.",
        Constraints(),
    )
    task.reset(f"{passage} Where is the Louvre?", ["Paris"], 0)
    task.rule = "Use only lowercase letters."
    assert task.step(passage.lower())[1] < 0.05 and task.step("the louvre is in paris")[1] == 1


def test_halving_always_wins_the_game_and_listing_numbers_never_does():
    for seed in range(50):
        game, done = Guessing(), False
        low = int(game.reset(seed).split("from ")[1].split()[0])
        high = low + NUMBERS - 1
        while not done:
            hint, reward, done = game.step(f"Is it {(guess := (low + high) // 2)}?")
            low, high = (guess + 1, high) if "higher" in hint else (low, guess - 1)
        game.reset(seed)
        assert reward == 1 and game.step(f"{game.secret} or 0")[1:] == (0, True)


def test_a_lost_game_earns_more_the_more_it_ruled_out():
    def earned(*offsets):
        game = Guessing()
        game.reset(0)
        game.secret = game.possible[-1]
        return sum(game.step(str(game.secret - offset))[1] for offset in offsets)

    assert 0 == earned(20, 20, 20, 20) < earned(11, 10, 9, 8) < earned(6, 3, 2, 1) < 0.5


@pytest.mark.parametrize("name", ["constraints", "guessing"])
def test_the_built_in_environments_need_no_data(name, tuned, little_starter_data):
    assert measured(tuned, environment=name, limit=3, max_new_tokens=8)["n"] == 3


def scores(source, name, replies, **columns):
    Path("r.py").write_text(source)
    problem = Problem(exchange("Say it."), [], columns=columns)
    episodes = [
        Episode(problem, [1], [2] * len(text), [], [], exchange("", text)[1:], True, [text]) for text in replies
    ]
    return score_episodes(choose_rewards([f"r.py:{name}"], None, 8, columns), episodes, CPU).total


@pytest.mark.parametrize(
    "source",
    [
        "def f(reply, keyword): return keyword in reply",
        "def f(reply, keyword=''): return keyword in reply",
        "def f(reply, **row): return row['keyword'] in reply",
        "def f(completions, keyword, **kwargs): return [w in text for text, w in zip(completions, keyword)]",
        "def f(completions, **kwargs): return [w in c[0]['content'] for c, w in zip(completions, kwargs['keyword'])]",
        "async def f(prompts, completions, keyword): return [w in text for text, w in zip(completions, keyword)]",
    ],
)
def test_a_reward_gets_the_column_that_it_names(source, caplog):
    assert scores(source, "f", ["a lamp", "a desk"], keyword="lamp") == [1, 0] and "default" not in caplog.text


def test_a_default_that_stands_in_for_a_column_is_reported(caplog):
    assert scores("def f(reply, keywrod=''): return keywrod in reply", "f", ["a desk"], keyword="lamp") == [1]
    assert "gets its default of '' for keywrod" in caplog.text


def test_data_of_messages_gives_a_trl_reward_messages():
    source = "def f(prompts, completions, **_): return [len(p) + len(c) for p, c in zip(prompts, completions)]"
    assert scores(source, "f", ["abc"], prompt=exchange("Say it.")) == [2]
    assert scores(source, "f", ["abc"], prompt="Say it.") == [10]


@pytest.mark.parametrize(
    ("body", "message"),
    [("[1]", "not a list with a number for each of 2"), ("[1 / (c != 'b') for c in completions]", "(?s)Zero.*▸ b")],
)
def test_a_trl_reward_that_fails_is_named(body, message):
    with pytest.raises(EpisodeFailed, match=message):
        scores(f"def f(completions, **_): return {body}", "f", ["a", "b"])


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        ("think_format_reward", [1, 0]),
        ("get_soft_overlong_punishment(20, 10)", [-0.9, 0]),
        ("get_repetition_penalty_reward(3)", [-16 / 17, 0]),
    ],
)
def test_trls_own_rewards_run_unchanged(made, expected):
    pytest.importorskip("trl")
    source = f"from trl.rewards import {made.partition('(')[0]}\nf = {made}"
    assert scores(source, "f", ["<think>so</think>No", "Yes"]) == pytest.approx(expected)


def test_a_reward_of_none_does_not_apply(coin):
    Path("r.py").write_text("def heads(reply): return 1 if reply == 'heads' else None\ndef never(reply): pass")
    flags = coin | {"max_steps": 3}
    assert "There was no signal" in kindling("grpo", **flags, reward="r.py:heads").err  # None is not 0.
    assert "each returned None" in kindling("ppo", **flags, reward="r.py:never").err
    said = kindling("grpo", **flags, reward=["answer", "r.py:never"], overwrite=1).err
    assert "no signal" not in said.lower()


@pytest.mark.parametrize(
    ("later", "warned"), [([[1], [2], [3], [4]], "length"), ([[1] * 9] * 4, "share"), (None, None)]
)
def test_a_collapse_of_length_or_variety_is_warned_of(later, warned, caplog):
    watcher, varied = SignalWatcher(False, SINGLE_PROCESS), [[token] * 9 for token in range(4)]
    blank = Episode(Problem(exchange("?"), []), [], [], [], [], exchange("", "Hm")[1:], True)
    for step, replies in enumerate([varied, *[later or varied] * 4]):
        episodes = [replace(blank, completion_ids=ids, log_probs=[0.0] * len(ids)) for ids in replies]
        watcher.record(step, [ScoredGroup(episodes, torch.arange(4.0))], has_signal=True)
    assert [each.message.split()[1] for each in caplog.records if each.levelname == "WARNING"] == [warned] * bool(
        warned
    )
