"""The smaller benchmarks measure what they say that they do."""

import json
from pathlib import Path

import pytest

from kindling.benchmarks import BenchSettings, data, structured
from kindling.benchmarks.documents import _measure, _read_articles, _save_articles
from kindling.benchmarks.workloads import WorkloadBuilder
from support import CPU, kindling, real_data


def test_the_benchmark_measures_the_divergence_and_the_memory(tuned, tmp_path):
    workload = WorkloadBuilder(BenchSettings(load_from=str(tuned)), CPU, tmp_path).quantized_decoding("int8")
    divergence, memory = workload.figures.values()
    assert 0 < divergence < 0.01
    assert 0.25 < memory < 0.6  # So narrow a model is mostly padding.
    assert {worker.arguments["quantize"] for worker in workload.workers.values() if worker} == {"int8"}


@pytest.mark.bench
def test_the_data_benchmark_measures_two_sizes(files, monkeypatch):
    monkeypatch.setattr(data, "FORMATS", {"conversations": data.FORMATS["conversations"]})
    small, large = json.loads(kindling("bench data --json", data_path=files / "text.jsonl", megabytes=10).out)["rows"]
    assert (small["MB"], large["MB"]) == (0, 1)
    assert large["share"] == pytest.approx(large["tokens_per_second"] / large["bare"], abs=0.01)


def test_the_benchmark_counts_only_valid_replies_as_valid(parrot, monkeypatch):
    def figures():
        return json.loads(kindling("bench structured --json", load_from=parrot, replies=10).out)["figures"]

    constrained = figures()
    assert constrained["valid"] == constrained["finished"] > 0
    monkeypatch.setattr(structured, "text_grammar", lambda *_: None)
    unconstrained = figures()
    assert unconstrained["valid"] < unconstrained["finished"]


@pytest.mark.bench
def test_the_serving_benchmark_compares_one_client_with_eight(parrot):
    report = json.loads(kindling("bench serve --json", load_from=parrot, requests=10).out)
    assert [row["clients"] for row in report["rows"]] == [1, 8]
    assert report["figures"]["same_text"] == 1


@pytest.mark.bench
def test_the_benchmark_of_turns_finds_the_same_text_with_and_without_the_cache(parrot):
    report = json.loads(kindling("bench turns --json", load_from=parrot).out)
    first, second, _ = report["rows"]
    assert first["cached_tokens"] < 10 < 1500 < second["cached_tokens"]
    assert report["figures"]["same_text"] == 1


def test_the_right_passage_comes_first_for_nine_in_ten_of_xquads_questions():
    articles = _read_articles((str(real_data("tasks/xquad_en_32_articles.json")),))
    _save_articles(articles, Path("xquad"))
    questions = [question for article in articles for question in article.questions]
    assert _measure(BenchSettings(), Path("xquad"), Path("out"), questions)["right_first"] >= 0.9
    unrelated = [
        question._replace(text=other.text) for question, other in zip(questions, questions[400:500], strict=False)
    ]
    assert _measure(BenchSettings(), Path("xquad"), Path("out"), unrelated)["right_first"] < 0.05
