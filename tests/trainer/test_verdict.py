"""A verdict says "improved" only of a model that has learned its job, on data that it has not seen."""

import json
import shutil
from itertools import pairwise
from pathlib import Path
from random import Random

import pytest

from kindling.dataset.corpus import read_corpus
from kindling.dataset.settings import SplitSettings
from kindling.trainer.run import monitor
from support import interrupted, kindling, read_rows, read_run, tokenizer, write_rows

FAULTS = Path(__file__).parent / "faults"
OUT = Path("out")
QUICK = {"batch_size": 2, "learning_rate": 5e-3}


def split(path, **flags):
    corpus = read_corpus(SplitSettings(data_path=(str(path),), **flags), tokenizer(), "sft", OUT)
    return [[corpus.tokenizer.decode(each.ids) for each in part.records()] for part in (corpus.train, corpus.held_out)]


def evaluated(**flags):
    outcome = kindling("eval --task match --json", **flags)
    return [json.loads(line) for line in outcome.out.splitlines()], outcome.err


def rewarded(command, tuned, body, **flags):
    Path("mine.py").write_text(f"import random\nrandom.seed(0)\ndef reward(reply):\n    return {body}\n")
    prompts = write_rows(Path("prompts.jsonl"), [{"prompt": f"Say hi to {number}"} for number in range(200)])
    flags = {"max_steps": 2, "max_gen_len": 4, "num_generations": 2, "val_fraction": 0.2} | flags
    return kindling(command, from_weight=tuned, data_path=prompts, reward="mine.py:reward", **flags).err


@pytest.mark.parametrize("name", ["near_dups.csv", "random_labels.csv", "majority85.csv"])
def test_labels_that_cannot_be_learned_are_no_better_than_the_commonest(name, pretrained):
    said = kindling("sft", from_weight=pretrained, data_path=FAULTS / name, max_steps=30, **QUICK).err
    assert read_run(OUT / "full_sft")["verdict"]["outcome"] == "no_difference"
    assert "not shown to be better than the commonest answer" in said
    assert "improved" not in said


@pytest.mark.parametrize("endings", [("", ".", "?", "!"), ("", " please", " thanks!", " now")])
def test_near_duplicates_stay_on_one_side(endings):
    rng = Random(0)
    texts = [" ".join("".join(rng.choices("abcdefgh", k=5)) for _ in range(7)) for _ in range(100)]
    rows = [{"text": text + end, "label": "ab"[index % 2]} for index, text in enumerate(texts) for end in endings]

    def on_both_sides(**flags):
        sides = ["\n".join(side) for side in split(write_rows(Path("rows.jsonl"), rows), val_fraction=0.2, **flags)]
        return sum(all(text in side for side in sides) for text in texts)

    assert on_both_sides() == 0
    assert on_both_sides(data_version=1) > 10


def test_conversations_with_one_opening_are_split():
    assert len(split(FAULTS / "same-opening.jsonl")[1]) >= 3


def test_the_last_row_of_a_label_is_never_held_out():
    rows = [{"text": f"{n} is the number {n * n}", "label": f"rare{n}" if n < 40 else "ab"[n % 2]} for n in range(200)]
    held_out = split(write_rows(Path("rows.jsonl"), rows), val_fraction=0.3)[1]
    assert held_out and not any("rare" in text for text in held_out)


def test_every_row_of_an_faq_is_taught_and_those_not_given_back_are_named(pretrained):
    assert [len(side) for side in split(FAULTS / "faq.csv")] == [30, 0]
    assert split(FAULTS / "faq.csv", val_fraction=0.2)[1]

    Path("faq.csv").write_text((FAULTS / "faq.csv").read_text() + "Where is the shop?,It has moved.\n")
    said = kindling(
        "sft", from_weight=pretrained, data_path="faq.csv", learning_rate=0.01, batch_size=4, max_steps=80
    ).err
    run = read_run(OUT / "full_sft")
    kindling("eval --task match", data_path="faq.csv", output="replies.jsonl")
    wrong = [row["prompt"] for row in read_rows(Path("replies.jsonl")) if not row["match"]]
    assert (
        run["last"]["evidence"]["taught"]["missed"] == wrong == ["Where is the shop?"]
    )  # It cannot give both answers.
    assert "gives back 30 of the 31" in said and "not for 'Where is the shop?'" in said
    assert (run["verdict"]["outcome"], run["greedy"]) == ("not_measured", True)


def test_eval_counts_the_rows_of_every_stage_that_it_was_trained_on_and_scores_the_rest(pretrained):
    kindling("sft", from_weight=pretrained, data_path=FAULTS / "dups.csv", val_fraction=0, max_steps=2, **QUICK)
    kindling("lora", data_path=FAULTS / "held_out.csv", val_path=FAULTS / "held_out_val.csv", max_steps=2, **QUICK)
    seen = (FAULTS / "dups-test.csv").read_text().splitlines()
    Path("test.csv").write_text("\n".join([*seen, seen[1].capitalize().replace(",", "!,"), "Something new,keep"]))
    (first, second), said = evaluated(load_from=["full_sft", "lora"], data_path="test.csv")
    assert (first["trained_on"], second["trained_on"], first["not_trained_on"]["n"]) == (21, 21, 1)
    assert "was trained on 21 of these 22 rows" in said
    assert (first["baseline"]["name"], first["baseline"]["score"] >= 21 / 22) == ("the nearest training row", True)
    assert (second["compared"]["model"], second["compared"]["outcome"]) == ("full_sft", "no_difference")
    assert (
        "On the rows that are new, lora"
        in kindling("eval --task match --load_from full_sft lora --data_path test.csv").err
    )

    (held_out,), _ = evaluated(load_from="lora", data_path=FAULTS / "held_out.csv", held_out=1)
    assert (held_out["n"], held_out["trained_on"]) == (40, 0)
    kindling("lora", from_resume=1, max_steps=3)
    assert evaluated(load_from="lora", data_path="test.csv")[0][0]["trained_on"] == 21


def test_a_coin_for_a_reward_shows_no_difference_and_no_accuracy(tuned):
    said = rewarded("grpo", tuned, "float(random.random() < 0.5)", learning_rate=1e-12)
    assert read_run(OUT / "grpo")["verdict"]["outcome"] == "no_difference"
    assert "too little to tell" in said and "accuracy" not in said
    assert "Outside its task, 0 of 5 replies" in said


def test_a_reward_that_ruins_other_replies_shows_them(tuned):
    said = rewarded("grpo", tuned, "reply.count('e')", learning_rate=0.02, max_steps=12, num_generations=8)
    assert read_run(OUT / "grpo")["verdict"]["outcome"] == "improved"
    assert "Outside its task, 5 of 5 replies" in said and "    before: " in said
    kindling("report grpo")
    assert "Outside its task" in (OUT / "grpo/report.html").read_text()


@pytest.mark.parametrize("command", ["grpo", "ppo"])
def test_equal_rewards_are_called_no_signal(command, tuned):
    said = rewarded(command, tuned, "0.0")
    assert "There was no signal" in said and "learning_rate" not in said


def test_dpo_says_what_it_measured_and_how_many_replies_changed(tuned):
    rows = [{"prompt": f"Say {number}.", "chosen": "Yes.", "rejected": "No."} for number in range(100)]
    flags = {"data_path": write_rows(Path("pairs.jsonl"), rows), "val_fraction": 0.2, "learning_rate": 1e-6}
    said = kindling("dpo", from_weight=tuned, max_steps=2, **flags).err
    assert "how it ranks two given replies" in said and "0 of 10 to held-out prompts changed" in said


def test_a_report_compares_runs_on_their_common_records(pretrained, files):
    flags = {"from_weight": pretrained, "data_path": files / "chats.jsonl", "val_fraction": 0.3}
    kindling("sft", **flags, max_steps=1, learning_rate=1e-6, save_weight="idle")
    kindling("sft", **flags, max_steps=10, save_weight="busy")
    kindling("report idle busy")
    assert "busy is better than idle (loss -" in (OUT / "report.html").read_text()


def test_a_run_of_the_first_data_version_resumes_on_its_split_and_gets_no_claim(pretrained, monkeypatch):
    flags = {"from_weight": pretrained, "data_path": shutil.copy(FAULTS / "faq.csv", "."), "max_steps": 4}
    interrupted(monkeypatch, "sft", 2, **flags, data_version=1, **QUICK)
    for path in OUT.rglob("run.json"):  # This is what such a run lacks.
        run = json.loads(path.read_text())
        del run["settings"]["data_version"], run["evidence"], run["tunes_chat_model"]
        run.pop("best", None)
        path.write_text(json.dumps(run))
    said = kindling("sft", from_resume=1).err
    assert "Validation on 3 conversations" in said
    assert read_run(OUT / "full_sft")["verdict"]["outcome"] == "not_measured"


@pytest.fixture
def slow_steps(monkeypatch):
    """Each step takes ten seconds by the run's clock."""
    monkeypatch.setattr(monitor.Monitor, "_now", lambda self: 10.0 * self.state.step)
    after_step = monitor.Monitor.after_step

    def timed(self, metrics):
        self.state.seconds = 10.0 * self.state.step
        after_step(self, metrics)

    monkeypatch.setattr(monitor.Monitor, "after_step", timed)


def test_every_step_of_a_timed_run_learns(slow_steps, pretraining):
    kindling("pretrain", **pretraining, minutes=0.9, keep="last", log_interval=1, batch_size=1)
    rates = [row["lr"] for row in read_rows(OUT / "pretrain/metrics.jsonl")]
    assert rates[-1] > 0.1 * max(rates)


def test_a_crash_loses_at_most_a_fifth_of_a_run(slow_steps, pretraining, monkeypatch):
    saved, save = [0], monitor.save_checkpoint
    monkeypatch.setattr(monitor, "save_checkpoint", lambda *given: (saved.append(given[3].position.step), save(*given)))
    kindling("pretrain", **pretraining, minutes=5, keep="last", batch_size=1)
    assert max(later - earlier for earlier, later in pairwise(saved)) <= saved[-1] / 5
