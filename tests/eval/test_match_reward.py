"""`--reward match` in reinforcement learning."""

from pathlib import Path

import pytest

from kindling.eval.episodes.episode import Episode
from kindling.eval.episodes.rewards import match_reward
from kindling.eval.match import MatchProblem
from support import exchange, kindling, read_rows, read_run, refusal, write_rows

BOOKING = '{"people":"2","time":"7"}'


@pytest.mark.parametrize(
    ("expected", "reply", "finished", "reward"),
    [
        ("spam", "spam\n", True, 1),
        ("spam", "Spam.", True, 0),
        ("spam", "spam", False, 0),
        (BOOKING, '{"time": "7", "people": "2"}', True, 1),
        (BOOKING, '{"time": "7"}', True, 1 / 3),
        (BOOKING, '{"time": "7"}', False, 0),
        (BOOKING, '{"time": "7", "people": "2", "date": null}', True, 0.5),
        (BOOKING, '{"time": "7", "people": "2"', True, 0),
    ],
)
def test_a_match_earns_1_and_other_json_half_of_its_f1(expected, reply, finished, reward):
    episode = Episode(MatchProblem(exchange("?"), [expected]), [], [], [], [], exchange("", reply)[1:], finished)
    assert match_reward(episode) == pytest.approx(reward)


@pytest.mark.parametrize("stage", ["grpo", "ppo", "agent"])
def test_validation_reports_the_share_of_exact_matches(stage, parrot, tmp_path):
    rows = [{"question": "ping", "answer": answer} for answer in ("pong", "Pong", "pong.", "PONG")]
    data = write_rows(tmp_path / "a.jsonl", rows)
    flags = {"from_weight": parrot, "data_path": data, "val_path": data, "max_steps": 1, "num_generations": 2}
    for reward, accuracy in (("match", 0.25), ("answer", 1)):
        kindling(stage, **flags, batch_size=2, max_gen_len=8, reward=reward, save_weight=reward)
        assert read_run(Path("out", reward))["before"] == {"accuracy": accuracy, "reward": accuracy}


def test_the_expected_reply_is_read_as_it_is_written(parrot, tmp_path):
    (tmp_path / "spy.py").write_text("def spy(answers):\n    print(answers[0])\n    return 0\n")
    rows = [
        {"question": "a", "answer": "1,200.0"},
        {"instruction": "b", "output": '{"b": 1}'},
        {"instruction": "c", "output": {"c": 1}},
        {"messages": exchange("d", "first", "e", "last")},
    ]
    data = write_rows(tmp_path / "a.jsonl", rows)
    flags = {"from_weight": parrot, "data_path": data, "val_path": data, "max_steps": 1, "max_gen_len": 2}
    printed = kindling("grpo", **flags, batch_size=2, reward=["match", "spy.py:spy"]).out
    assert set(printed.splitlines()) >= {"1,200.0", '{"b": 1}', '{"c":1}', "last"}
    assert "Give one of them" in refusal("grpo", **flags, reward=["match", "answer"], save_weight="both")


def test_grpo_learns_a_table_of_labels(coin, tmp_path):
    tables = {}
    for name in ("data_path", "val_path"):
        tables[name] = tmp_path / f"{name}.csv"
        tables[name].write_text("text,label\n" + "".join(f"{row['question']},heads\n" for row in read_rows(coin[name])))
    kindling("grpo", **coin | tables, reward="match")
    run = read_run(Path("out/grpo"))
    assert run["before"]["accuracy"] < 0.2
    assert run["after"]["accuracy"] > 0.8
