import json
import math
from types import SimpleNamespace

import pytest

from kindling.benchmarks.pretrain import search_speedups
from kindling.benchmarks.pretrain.sweep import (
    Trial,
    hill_climb,
    scaled_batch_size,
    scaled_learning_rate,
    shifted_preset,
)
from kindling.benchmarks.workers.peer_pretraining import packed_rows, padded_rows, train
from kindling.device.kernels.cross_entropy import IGNORED
from support import kindling, refusal, stories


def run_in_this_process(module, *arguments):
    if module == "kindling.app":
        kindling(" ".join(arguments))
    else:
        train(**json.loads(*arguments))


@pytest.mark.bench
def test_the_report_has_the_runs_that_were_made(tmp_path, monkeypatch):
    monkeypatch.setattr("kindling.benchmarks.pretrain.SPEEDUPS", (1,))
    monkeypatch.setattr("kindling.benchmarks.pretrain.FIRST_SPEEDUP", 1)
    (tmp_path / "text_train.txt").write_text("\n\n".join(stories(600)))
    flags = {"minutes": 0.02, "preset": "1m", "peer_batch_size": 2, "peer_learning_rate": 1e-3}
    (tmp_path / "text_test.txt").write_text("This is a split of its own.")
    outcome = kindling("bench pretrain --json", data_path="text*.txt", **flags)
    assert "--split" in outcome.err  # It says that it leaves the test file out.
    report = json.loads(outcome.out)
    plain, ours, packed = report["rows"]
    assert [row["trainer"] for row in report["rows"]] == ["plain recipe", "Kindling", "packed recipe"]
    assert {(row["preset"], row["dtype"]) for row in report["rows"]} == {("1m", plain["dtype"])}
    for peer, figure in ((plain, "speedup"), (packed, "packed_speedup")):
        reached = ours["bits_per_byte"] <= peer["bits_per_byte"]
        assert report["figures"][figure] == (peer["seconds"] / ours["seconds"] if reached else None)
    assert "--preset cannot apply" in refusal("bench pretrain", own_size=1, preset="5m")


def test_with_its_own_size_the_baseline_tries_a_larger_model_and_kindling_chooses(tmp_path, monkeypatch):
    monkeypatch.setattr("kindling.benchmarks.pretrain.SPEEDUPS", (4,))
    monkeypatch.setattr("kindling.benchmarks.pretrain.race._run_module", run_in_this_process)
    monkeypatch.setattr("kindling.benchmarks.pretrain.sweep.SIZES", ["1m", "2m"])
    (tmp_path / "text.txt").write_text("\n\n".join(stories(600)))
    flags = {"minutes": 0.005, "own_size": 1, "peer": "plain", "peer_batch_size": 2, "peer_learning_rate": 1e-3}
    outcome = kindling("bench pretrain --json", data_path="text.txt", **flags)
    assert outcome.err.count("with size 1m") == outcome.err.count("with size 2m") == 1
    assert json.loads(outcome.out)["rows"][-1]["preset"] == "1m"  # Without --own_size it would be 5m.


@pytest.mark.parametrize("optimum", [Trial("1m", 1, 0.004), Trial("8m", 16, 0.00025)])
def test_a_sweep_finds_the_best_trial_in_either_direction(optimum):
    sizes = ["1m", "2m", "5m", "8m", "15m"]

    def loss(trial):
        ratios = (trial.batch_size / optimum.batch_size, trial.learning_rate / optimum.learning_rate)
        return abs(sizes.index(trial.preset) - sizes.index(optimum.preset)) + sum(abs(math.log(r)) for r in ratios)

    first = Trial("2m", 4, 0.001)
    assert hill_climb(first, [scaled_learning_rate, scaled_batch_size, shifted_preset], loss) == optimum
    assert hill_climb(first, [scaled_batch_size], loss) == first._replace(batch_size=optimum.batch_size)


@pytest.mark.parametrize(
    ("targets", "tried"),
    [([6.2], [4, 5, 6, 8]), ([3.2], [4, 3.5, 3]), ([6.2, 4.2], [4, 5, 6, 8]), ([4.2, 3.2], [4, 5, 3.5, 3])],
)
def test_kindlings_time_changes_until_the_outcome_does_and_no_run_is_repeated(targets, tried):
    speedups = []
    runs = search_speedups(lambda speedup: speedups.append(speedup) or SimpleNamespace(bits_per_byte=speedup), targets)
    assert speedups == tried
    assert [run.bits_per_byte for run in runs] == sorted(tried)


def test_the_baselines_rows_are_padded_or_full():
    documents = [[5, 6], [7, 8, 9, 10, 11, 12]]
    assert list(padded_rows(iter(documents), 5, 0)) == [
        ([0, 5, 6, 0, 0], [0, 5, 6, 0, IGNORED]),
        ([0, 7, 8, 9, 0], [0, 7, 8, 9, 0]),
    ]
    assert [ids for ids, _ in packed_rows(iter(documents), 5, 0)] == [[0, 5, 6, 0, 7], [8, 9, 10, 11, 12]]
