import csv
import json
import shutil

import pytest
import torch

from kindling.eval.client import LocalClient, Response
from kindling.model import load
from kindling.model.transformer import Transformer
from kindling.text.messages import CALCULATOR, tool_call
from parrot import WITH_CALLS
from support import (
    exchange,
    kindling,
    listening,
    logits,
    read_rows,
    read_run,
    real_data,
    records,
    refusal,
    with_capabilities,
    write_rows,
)


def measured(task, **flags):
    return json.loads(kindling("eval --json", task=task, **flags).out)


def test_bits_per_byte_after_reloading_are_those_that_training_reported(pretrained, files):
    result = measured("bpb", load_from=pretrained, data_path=files / "text.jsonl", held_out=1, max_seq_len=64)
    assert result["score"] == pytest.approx(read_run(pretrained)["after"]["val_bpb"], rel=1e-5)
    assert result["low"] < result["score"] < result["high"]
    assert measured("bpb", load_from=pretrained, data_path=files / "text.jsonl", limit=7)["n"] == 7


def test_acc_and_acc_norm_equal_a_plain_computation(pretrained, tmp_path):
    model, choices = load(pretrained), ["q", "the garden, and gave the ball to the garden."]
    queries = ["Once upon a time", "Mia found it in", "They went to"]
    scores = []
    for query in queries:
        lead, wholes = (
            len(model.tokenizer.encode(query)),
            [model.tokenizer.encode(f"{query} {choice}") for choice in choices],
        )
        scores.append(
            [
                logits(model, [ids])[0, lead - 1 : -1].log_softmax(-1)[range(len(ids) - lead), ids[lead:]].sum()
                for ids in wholes
            ]
        )
    plain, by_length = (
        torch.tensor(scores).div(torch.tensor(sizes)).argmax(dim=1) for sizes in (1, list(map(len, choices)))
    )
    rows = [{"query": query, "choices": choices, "gold": int(gold)} for query, gold in zip(queries, plain, strict=True)]
    result = measured("choice", load_from=pretrained, data_path=write_rows(tmp_path / "a.jsonl", rows))
    assert (result["task"], result["n"], result["score"]) == ("choice", 3, 1)
    assert result["acc_norm"] == pytest.approx((plain == by_length).float().mean())
    assert result["acc_norm"] < 1


@pytest.mark.parametrize(
    ("name", "count", "ending", "gold"),
    [
        ("arc_easy", 2376, "food webs?\nAnswer:", 0),
        ("openbook_qa", 500, "save money is to", 1),
        ("piqa_valid", 1838, "occupants?\nAnswer:", 0),
        ("qasc_dev", 926, "of what?\nAnswer:", 5),
        ("hellaswag_val_sample", 1000, "your body. A few women", 3),
    ],
)
def test_each_multiple_choice_layout_is_read(name, count, ending, gold):
    found = records(real_data(f"choice/{name}.jsonl"), "choice")
    assert (len(found), found[0]["prompt"][-len(ending) :], found[0]["gold"]) == (count, ending, gold)


def test_labels_in_a_file_of_their_own_must_be_there_and_match(tmp_path, tuned):
    flags = {
        "load_from": tuned,
        "data_path": write_rows(tmp_path / "a.jsonl", [{"goal": "g", "sol1": "a", "sol2": "b"}] * 2),
    }
    assert "NAME-labels.lst" in refusal("eval --task choice", **flags)
    (tmp_path / "a-labels.lst").write_text("0\n")
    assert "has 1 label," in refusal("eval --task choice", **flags)
    (tmp_path / "a-labels.lst").write_bytes("0\r\n1\r\n".encode("utf-8-sig"))
    assert measured("choice", **flags)["score"] == 0.5


def test_maths_is_checked_with_and_without_the_calculator(parrot, tmp_path):
    rows = [{"question": "multiply", "answer": "6*7\n#### 42"}, {"question": "ping", "answer": 42}]
    flags = {"load_from": parrot, "data_path": write_rows(tmp_path / "a.jsonl", rows), "max_new_tokens": 60}
    result = measured("math", **flags, samples=3, temperature=0.1)
    assert [result[name] for name in ("n", "score", "pass@3", "used_tools")] == [2, 0.5, 0.5, 0.5]
    assert measured("math", **flags, tools=0)["score"] == 0
    assert measured("math", **flags | {"max_new_tokens": 2})["cut_off"] > 0


def test_the_best_of_n_is_the_one_whose_weakest_step_is_strongest(monkeypatch):
    from types import SimpleNamespace

    from kindling.dataset.records import Problem
    from kindling.eval import math_problems as maths

    scores = {"1": 0.99, "2": 0.1, "3": 0.6, "4": 0.7, "9": 1.0}
    monkeypatch.setattr(maths, "score_steps", lambda _, found: [[scores[step] for step in steps] for _, steps in found])
    answers = [
        SimpleNamespace(text=text, messages=exchange("", text)[1:], finished=text != "9")
        for text in ("2\n1", "3\n4", "9")
    ]
    assistant = SimpleNamespace(answer_all=lambda _: answers, toolbox=SimpleNamespace(names=[]))
    score = maths.measure_math(assistant, [Problem(exchange("?"), ["4"])], 3, prm=object())
    assert (score.score, score.extras["best_of_3"]) == (pytest.approx(1 / 3), 1)


def test_tool_calls_are_measured_alike_here_and_at_an_address(parrot, tmp_path, monkeypatch):
    monkeypatch.setattr("kindling.eval.client.FIRST_WAIT_SECONDS", 0)

    def expecting(question, expression, result):
        call = {
            "role": "assistant",
            "content": "",
            "tool_calls": [tool_call("calculate_math", {"expression": expression})],
        }
        return [*exchange(question), call, {"role": "tool", "content": result}, *exchange("", result)[1:]]

    chats = [
        WITH_CALLS[0],
        expecting("multiply", "7 * 6", "42"),
        expecting("multiply", "6*8", "48"),
        expecting("ping", "1", "1"),
        exchange("ping", "pong"),
    ]
    data = write_rows(tmp_path / "a.jsonl", [{"messages": chat, "tools": [CALCULATOR]} for chat in chats])
    with listening("serve", load_from=parrot, api_key="sesame") as address:
        flags = {"load_from": [parrot, f"{address}/v1"], "data_path": data}
        outcome = kindling("eval --task toolcall --json", **flags, api_key="sesame")
        matched = kindling("eval --task match --json", **flags, api_key="sesame")
        assert "answered 401" in refusal("eval --task toolcall", **flags)
    for result in map(json.loads, outcome.out.splitlines()):
        assert [result[name] for name in ("n", "right_tool", "valid_arguments", "score")] == [4, 0.75, 0.75, 0.5]
    # Only the first and the last conversation end as the parrot would end them.
    assert [json.loads(line)["score"] for line in matched.out.splitlines()] == [0.4, 0.4]
    assert "1 skipped for having no tool call" in outcome.err
    assert "server is running" in refusal("eval --task toolcall", **flags)


@pytest.mark.parametrize("task", ["bpb", "choice", "match", "math", "toolcall", "preference"])
def test_several_models_share_a_table_on_the_starter_data(task, tuned, parrot):
    short = {"max_new_tokens": 4} if task in ("math", "toolcall") else {}
    header, *rows = kindling("eval", task=task, load_from=[tuned, parrot], limit=5, **short).out.splitlines()
    assert "95% interval" in header
    assert [row.split()[:2] for row in rows] == [[str(tuned), "5"], [str(parrot), "5"]]


def test_with_no_task_it_shows_replies_and_takes_no_flag_of_a_task(tuned):
    assert kindling("eval", load_from=tuned, max_new_tokens=2).out.count(f"{tuned} > ") == 5
    assert "--samples does not apply to --task bpb" in refusal("eval", load_from=tuned, task="bpb", samples=2)
    assert "A weight" in refusal("eval", load_from=tuned, task="bpb", data_path="a.txt:3")
    assert "no model 'absent'" in refusal("eval", load_from=[tuned, "absent"], task="bpb")


@pytest.fixture
def labels(tmp_path):
    """A table that is sorted by label. The parrot says "pong" to ping, and "never before" to again."""
    rows = ["ping,pong"] * 4 + ["again,pong", "dragon,pong"] + ["again,never before"] * 2
    (tmp_path / "labels.csv").write_text("\n".join(["text,label", *rows]))
    return tmp_path / "labels.csv"


def replying(monkeypatch, *replies):
    """Make every local model give these replies, in turn. Return the set of the types that the models computed in."""
    remaining, dtypes = iter(replies), set()

    def respond(client, chats, _):
        dtypes.add(client.model.runtime.dtype)
        return [Response({"role": "assistant", "content": next(remaining)}, False) for _ in chats]

    monkeypatch.setattr(LocalClient, "respond", respond)
    return dtypes


def test_labels_get_a_score_a_macro_f1_and_their_confusions(parrot, labels):
    result = measured("match", load_from=parrot, data_path=labels, max_new_tokens=40)
    assert [result[name] for name in ("n", "score", "kind", "unknown_label")] == [8, 0.75, "labels", 1 / 8]
    assert result["low"] < 0.75 < result["high"]
    assert result["macro_f1"] == pytest.approx(0.8)  # pong has 4 right of 4 and 6, and the other 2 of 3 and 2.
    assert result["confusions"][0] == {"expected": "pong", "reply": "never before", "count": 1}
    shown = kindling("eval --task match", load_from=parrot, data_path=labels).out.splitlines()
    assert shown[1].split()[1:3] == ["8", "0.750"]
    assert shown[-2].split() == ["pong", "never", "before", "1"]


def test_json_answers_get_their_validity_and_f1_by_field(parrot, tmp_path, monkeypatch):
    rows = [{"instruction": "ping", "output": {"time": "7", "people": 2}}] * 3
    flags = {"load_from": parrot, "data_path": write_rows(tmp_path / "a.jsonl", rows)}
    replying(monkeypatch, *['{"people":2,"time":"7"}', '{"time": "7"}', "At seven."] * 2)
    result = measured("match", **flags)
    assert [result[name] for name in ("score", "valid_json", "field_f1")] == pytest.approx([1 / 3, 2 / 3, 2 / 3])
    counts = {"expected": 3, "predicted": 1, "correct": 1}
    assert result["fields"]["people"] == pytest.approx(counts | {"precision": 1, "recall": 1 / 3, "f1": 0.5})
    assert kindling("eval --task match", **flags).out.split()[-6:] == ["time", "3", "2", "1.000", "0.667", "0.800"]


def test_the_last_reply_is_the_expected_one_and_the_earlier_turns_are_its_prompt(parrot, tmp_path):
    chats = [exchange("ping", "pong", "again", "pong twice"), exchange("think", "Done."), WITH_CALLS[1]]
    data = write_rows(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])
    outcome = kindling("eval --task match --json", load_from=parrot, data_path=data, max_new_tokens=40)
    assert [json.loads(outcome.out)[name] for name in ("n", "score")] == [2, 1]
    assert "1 skipped for having no final reply" in outcome.err
    assert "Raise --max_new_tokens" in kindling("eval --task match", load_from=parrot, data_path=data).err
    only_calls = write_rows(tmp_path / "b.jsonl", [{"messages": WITH_CALLS[1]}])
    assert "no final reply" in refusal("eval --task match", load_from=parrot, data_path=only_calls)


def test_a_limit_takes_a_seeded_sample_from_all_over_the_file(parrot, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "ping", "response": str(row)} for row in range(100)])

    def sample(**flags):
        kindling("eval --task match --overwrite", load_from=parrot, data_path=data, limit=10, output="r.jsonl", **flags)
        return [int(row["expected"]) for row in read_rows(tmp_path / "r.jsonl")]

    first = sample()
    assert (len(set(first)), max(first) > 50) == (10, True)
    assert first == sample() != sample(seed=1)


def test_a_prompt_past_the_context_counts_as_wrong(parrot, tmp_path):
    rows = [{"prompt": prompt, "response": "pong"} for prompt in ("ping " * 5000, "ping")]
    outcome = kindling("eval --task match --json", load_from=parrot, data_path=write_rows(tmp_path / "a.jsonl", rows))
    assert [json.loads(outcome.out)[name] for name in ("n", "score")] == [2, 0.5]
    assert "Counted as wrong: 1 prompt" in outcome.err
    data = write_rows(tmp_path / "b.jsonl", rows[:1])
    assert "Every prompt" in refusal("eval --task match", load_from=parrot, data_path=data)


def test_replies_are_written_exactly_as_json_lines_and_never_as_formulas_in_csv(parrot, tmp_path, monkeypatch):
    texts = ["=1+1", "+1", "-1", "@A1", "\tx", "\rx", " =1", 'a "b",\n龍']
    rows = [{"prompt": "=ping", "response": "-1"}] * len(texts)
    flags = {"load_from": parrot, "data_path": write_rows(tmp_path / "a.jsonl", rows)}
    replying(monkeypatch, *texts * 2)
    for name in ("replies.jsonl", "new/replies.CSV"):
        kindling("eval --task match", **flags, output=name)
    written = read_rows(tmp_path / "replies.jsonl")
    assert [row["reply"] for row in written] == texts
    assert written[2] == {"model": str(parrot), "prompt": "=ping", "expected": "-1", "reply": "-1", "match": True}
    with (tmp_path / "new/replies.CSV").open(encoding="utf-8-sig", newline="") as file:
        cells = list(csv.DictReader(file))
    assert [row["reply"] for row in cells] == [*(f"'{text}" for text in texts[:-1]), texts[-1]]
    assert (cells[0]["prompt"], cells[0]["expected"]) == ("'=ping", "'-1")


def test_the_replies_never_replace_the_data_and_another_file_only_if_asked(parrot, labels, tmp_path):
    flags, before = {"load_from": parrot, "data_path": labels}, labels.read_bytes()
    (tmp_path / "link.csv").hardlink_to(labels)
    for name in ("labels.csv", "link.csv"):
        assert "part of the data" in refusal("eval --task match --overwrite", **flags, output=name)
    (tmp_path / "mine.csv").write_text("mine")
    assert "--overwrite" in refusal("eval --task match", **flags, output="mine.csv")
    assert (labels.read_bytes(), (tmp_path / "mine.csv").read_text()) == (before, "mine")
    assert ".csv or a .jsonl" in refusal("eval --task match", **flags, output="replies.xlsx")
    assert "--output names" in refusal("eval --task match --overwrite", **flags)
    assert "--output does not apply" in refusal("eval --task bpb", **flags, output="replies.csv")


@pytest.mark.parametrize("task", ["match", "math", "toolcall", "bpb", "preference", None])
def test_every_task_that_chats_uses_the_remembered_system_prompt_unless_given_another(
    task, parrot, tmp_path, monkeypatch
):
    model = shutil.copytree(parrot, tmp_path / "model")
    (model / "run.json").write_text(json.dumps(read_run(model) | {"system": "Remembered."}))
    rows = {
        "math": {"question": "ping", "answer": "1"},
        "preference": {"prompt": "ping", "chosen": "pong", "rejected": "no"},
    }
    data = write_rows(tmp_path / "a.jsonl", [rows.get(task, {"messages": WITH_CALLS[0], "tools": [CALCULATOR]})])
    flags = {"task": task, "data_path": data} if task else {"max_new_tokens": 1}
    seen, forward, tokenizer = [], Transformer.forward, load(model).tokenizer
    monkeypatch.setattr(
        Transformer, "forward", lambda net, ids, *rest, **named: seen.append(ids) or forward(net, ids, *rest, **named)
    )

    def prompts_read(**system):
        seen.clear()
        kindling("eval", load_from=model, **flags, **system)
        text = "".join(tokenizer.decode(ids.flatten().tolist()) for ids in seen)
        return [word for word in ("Remembered.", "Given.") if word in text]

    assert [prompts_read(), prompts_read(system="Given."), prompts_read(system="")] == [["Remembered."], ["Given."], []]


@pytest.mark.parametrize("task", ["match", "bpb"])
def test_data_that_comes_in_splits_is_evaluated_on_its_test_split(task, parrot, tmp_path):
    (tmp_path / "data").mkdir()
    for split, count in (("train", 5), ("valid", 3), ("test", 2)):
        write_rows(tmp_path / f"data/{split}.jsonl", [{"prompt": "ping", "response": "pong"}] * count)
    flags = {"load_from": parrot, "data_path": tmp_path / "data"}
    assert [measured(task, **flags, **split)["n"] for split in ({}, {"split": "train"})] == [2, 5]


def test_match_computes_in_the_precision_of_training_unless_told_otherwise(parrot, labels, monkeypatch):
    with_capabilities(monkeypatch, native_bfloat16=True)
    monkeypatch.setattr("kindling.device.precision.NARROWEST_FOR_CPU_BFLOAT16", 64)
    used = replying(monkeypatch, *[""] * 16)
    for flags, dtype in (({}, torch.bfloat16), ({"dtype": "float32"}, torch.float32)):
        used.clear()
        measured("match", load_from=parrot, data_path=labels, **flags)
        assert used == {dtype}
