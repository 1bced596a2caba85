"""Check that the benchmarks count the work that was done. No test depends on how fast it was."""

import json
from importlib.util import find_spec

import pytest
import torch

from kindling.base.errors import UserError
from kindling.benchmarks import BenchSettings, speed, workloads
from kindling.benchmarks.workers import our_training
from kindling.benchmarks.workers.protocol import Measurement, RoundTimer, Worker, run_interleaved
from kindling.benchmarks.workloads import WorkloadBuilder
from support import CPU, exchange, kindling, need, program, refusal, write_rows


def work_done(workload):
    need(find_spec("trl"), "trl")
    measurements = run_interleaved(
        {name: worker for name, worker in workload.workers.items() if worker}, 1, before_round=lambda: None
    )
    return {name: measurement.work for name, (measurement,) in measurements.items()}


@pytest.mark.bench
def test_both_sides_count_the_same_real_tokens(parrot, tmp_path):
    """Only one of these fits a row, so every way of packing them is the same."""
    rows = [{"messages": exchange(f"Count to {number}", "one two " * 60)} for number in range(1, 10)]
    builder = WorkloadBuilder(
        BenchSettings(load_from=str(parrot), chats_path=str(write_rows(tmp_path / "a.jsonl", rows))), CPU, tmp_path
    )
    done = work_done(builder.sft(lora_rank=4))
    tokens = builder._dataset("sft", builder.settings.chats_path).mean_tokens
    assert 256 < tokens < 500
    assert done == {"Kindling": 4 * tokens, "TRL": pytest.approx(4 * tokens, abs=4)}  # TRL keeps the last line break.


@pytest.mark.bench
def test_both_sides_count_the_rows_of_a_table(parrot, tmp_path):
    """A step has whole packed sequences, each with a few rows, so it has about as many rows as TRL's."""
    rows = [{"prompt": f"Text {n} " + "one two " * 6, "completion": f"label {n % 9}"} for n in range(100, 300)]
    settings = BenchSettings(load_from=str(parrot), labels_path=str(write_rows(tmp_path / "a.jsonl", rows)))
    workload = WorkloadBuilder(settings, CPU, tmp_path).labels()
    assert work_done(workload) == {"Kindling": pytest.approx(32, abs=8), "TRL": 32}
    num_blocks = json.loads((parrot / "config.json").read_text(encoding="utf-8"))["num_hidden_layers"]
    assert workload.workers["Kindling"].arguments["flags"]["lora_layers"] == num_blocks


@pytest.mark.bench
def test_both_sides_take_the_same_pairs_and_sample_the_same_number_of_episodes(tuned, tmp_path):
    builder = WorkloadBuilder(BenchSettings(load_from=str(tuned), rounds=1), CPU, tmp_path)
    assert work_done(builder.dpo()) == {"Kindling": 8, "TRL": 8}
    (ours,), (theirs,) = run_interleaved(builder.grpo().workers, 1, before_round=lambda: None).values()
    assert all(64 <= each.work <= 64 * 64 and len(each.rewards) == 2 for each in (ours, theirs))
    assert ours.rewards[0] == pytest.approx(theirs.rewards[0], rel=0.4) and ours.rewards[0] > 0


@pytest.mark.bench
def test_small_steps_and_batches_are_the_same_work_on_both_sides(tuned, tmp_path, little_starter_data):
    program("llama-server")
    builder = WorkloadBuilder(BenchSettings(load_from=str(tuned)), CPU, tmp_path)
    assert list(work_done(builder.small_steps("5m")).values()) == pytest.approx([10 * 1024] * 2, rel=0.01)
    assert all(8 <= tokens <= 8 * 64 for tokens in work_done(builder.decoding("int8", replies=8)).values())


def test_drafts_are_compared_on_the_same_replies(parrot, tmp_path):
    path = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "count"}, {"prompt": "ping"}])
    (tmp_path / "schema.json").write_text('{"const": "zebras munch"}')
    report = json.loads(
        kindling("bench drafts --json", load_from=parrot, prompts_path=path, json_schema="schema.json").out
    )
    drafts, plain = report["rows"]
    assert drafts["steps"] <= plain["steps"] == plain["tokens"] == drafts["tokens"] > 4
    assert report["figures"]["same_text"] == 1
    assert "--prompts_path" in refusal("bench drafts")


@pytest.mark.bench
def test_decoding_is_reported_with_a_plot_and_an_absent_baseline_as_absent(tuned, tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "which", lambda name: None)
    report = json.loads(kindling("bench decode --json", load_from=tuned, rounds=2, plot="speed.svg").out)
    ours, baseline, absent = report["rows"]
    assert report["figures"] == {"decoding, batch 1, float32": ours["overall"] / baseline["overall"]}
    assert (absent["by"], absent["overall"]) == ("llama.cpp", "absent")
    assert "vs. transformers" in (tmp_path / "speed.svg").read_text(encoding="utf-8")
    assert "a new .svg" in refusal("bench decode", plot="speed.svg")


def test_compiling_is_part_of_the_warmup(pretraining, monkeypatch):
    program("g++")
    events, set_stance = [], torch.compiler.set_stance
    monkeypatch.setattr(torch.nn.Module, "compile", lambda _: None)
    monkeypatch.setattr(torch.compiler, "set_stance", lambda name: events.append(name) or set_stance(name))
    monkeypatch.setattr(RoundTimer, "end_round", lambda *_: events.append("end of round"))
    flags = pretraining | {"batch_size": 2, "max_steps": 4, "use_compile": 1}
    our_training.run("pretrain", json.loads(json.dumps(flags, default=str)), "tokens", steps_per_round=1)
    assert events == ["force_eager", "default", "end of round", "default", "end of round", "default"]


def test_the_overall_rate_counts_the_slow_rounds_too():
    found = speed._statistics(
        [Measurement(10, 1, None), Measurement(10, 1, None), Measurement(10, 8, 2e6)], seconds_at_peak=0.1
    )
    assert found == {"overall": 3, "median": 10, "lowest": 1.25, "highest": 10, "share_of_limit": 0.3, "peak_MB": 2}


def test_a_worker_that_fails_is_named_with_its_reason():
    with pytest.raises(UserError, match=r"(?s)Mine stopped.*missing"):
        run_interleaved({"Mine": Worker("decoding", {})}, 1, before_round=lambda: None)
