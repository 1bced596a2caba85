"""The keys that version 0.1.0 wrote to files, printed with --json and sent from its server are all still there.

`stored/keys_v1.json` lists them, and is never written again. A dot leads into an object, and `[]` into a list.
"""

import json
from http.client import HTTPConnection

import pytest

from parrot import CALL, RESULT
from support import ROOT, TINY, exchange, kindling, listening, read_rows, read_run, write_rows

KEYS = json.loads((ROOT / "tests/stored/keys_v1.json").read_text(encoding="utf-8"))
FLAGS = json.loads((ROOT / "tests/stored/flags_v1.json").read_text(encoding="utf-8"))
STAGES = "pretrain sft lora dpo reward prm distill grpo ppo agent".split()
TOOL = {"type": "function", "function": {"name": "calculate_math", "description": "Calculate.", "parameters": {}}}
REWARD_FILE = """import json

def spaces(prompt, reply, answers, messages, finished):
    given = dict(prompt=prompt, reply=reply, answers=answers, messages=messages, finished=finished)
    with open({log!r}, "a") as file:
        print(json.dumps(given), file=file)
    return reply.count(" ")
"""


def key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    children = {f"{prefix}.{key}" if prefix else key: child for key, child in value.items()}
    return set(children).union(*(key_paths(child, path) for path, child in children.items()))


def lost_keys(output, *objects):
    """Return the keys that the named output had, and that none of these objects has."""
    expected = {key for group in KEYS if output in group["outputs"] for key in group["keys"]}
    assert expected, f"No keys are stored for {output}."
    return expected.difference(*map(key_paths, objects))


def printed_rows(command, **flags):
    return [json.loads(line) for line in kindling(f"{command} --json", **flags).out.splitlines()]


@pytest.fixture(scope="module")
def data(files, tmp_path_factory):
    """A file of each kind of record, by the stage that reads it."""
    folder = tmp_path_factory.mktemp("data")
    answered = [*exchange("multiply"), CALL, RESULT, {"role": "assistant", "content": "It is 42."}]
    questions = [f"What is {number} and one?" for number in range(12)]
    rows = {
        "sft": [{"messages": answered, "tools": [TOOL]}],
        "dpo": [{"prompt": text, "chosen": "One more.", "rejected": "No."} for text in questions],
        "prm": [{"prompt": text, "completions": ["Add.", "No."], "labels": [True, False]} for text in questions],
        "grpo": [{"question": text, "answer": "7"} for text in questions],
        "choice": [{"question": text, "choices": ["one", "two"], "answer": 0} for text in questions],
    }
    paths = {stage: write_rows(folder / f"{stage}.jsonl", records) for stage, records in rows.items()}
    return paths | {"pretrain": files / "text.jsonl"}


@pytest.fixture(scope="module")
def steps(files, data, tuned, tmp_path_factory):
    """A recipe's tables: two steps of every stage, with the options that add measures, and with the aliases."""
    folder = tmp_path_factory.mktemp("released")
    (folder / "mine.py").write_text(REWARD_FILE.format(log=str(folder / "calls.jsonl")), encoding="utf-8")
    chats, start = {"data_path": files / "chats.jsonl"}, {"from_weight": tuned}
    rewards = ["answer", "format", "length", f"{folder / 'mine.py'}:spaces"]
    sampling = start | {"data_path": data["grpo"], "reward": rewards, "max_gen_len": 10, "num_generations": 4}
    own = {
        "pretrain": TINY | {"data_path": data["pretrain"], "tokenizer": files / "tokenizer", "use_moe": True},
        "sft": chats | start,
        "lora": chats | start | {"lora_name": "adapter"},
        "dpo": start | {"data_path": data["dpo"], "sft_weight": 0.1},
        "reward": start | {"data_path": data["dpo"]},
        "prm": start | {"data_path": data["prm"]},
        "distill": chats | {"from_student_weight": tuned.parent / "pretrain", "from_teacher_weight": tuned},
        "grpo": sampling | {"beta": 0.1, "reward_model_path": folder / "reward"},
        "ppo": sampling,
        "agent": sampling,
    }
    short = {"max_steps": 2, "batch_size": 2, "val_fraction": 0.25}
    tables = {"tokenizer": {"data_path": data["pretrain"], "vocab_size": 300}}
    tables |= {stage: short | flags | {"save_weight": stage} for stage, flags in own.items()}
    del tables["lora"]["save_weight"]
    return folder, tables | {"export": {"load_from": tuned, "verify": False}}


@pytest.fixture(scope="module")
def runs(steps):
    """The folder that each step of the recipe wrote."""
    folder, tables = steps
    lines = []
    for name, table in tables.items():
        lines += [f"[{name}]", *(f"{key} = {json.dumps(value, default=str)}" for key, value in table.items())]
    (folder / "recipe.toml").write_text("\n".join(lines), encoding="utf-8")
    kindling("quickstart", config=folder / "recipe.toml", save_dir=folder, device="cpu")
    return {stage: folder / stage for stage in ("tokenizer", *STAGES)} | {"lora": folder / "adapter"}


@pytest.fixture(scope="module")
def ask(tuned):
    """A function that sends a request to `python -m kindling.app serve`, and returns the status and the body."""
    with listening("serve", weight=tuned, device="cpu") as address:

        def ask(route, body=None):
            connection = HTTPConnection(address.removeprefix("http://"), timeout=60)
            headers = {"Content-Type": "application/json"}
            connection.request("POST" if body else "GET", route, body and json.dumps(body), headers)
            response = connection.getresponse()
            text = response.read().decode()
            connection.close()
            return response.status, text

        yield ask


@pytest.mark.parametrize("stage", ["tokenizer", *STAGES])
def test_run_json_keeps_its_keys(stage, runs):
    run = read_run(runs[stage])
    assert not lost_keys(f"{stage} run.json", run)
    assert (run["stage"], run["status"]) == (stage, "finished")


@pytest.mark.parametrize("stage", STAGES)
def test_a_checkpoint_and_the_logs_keep_their_keys(stage, runs):
    checkpoint = read_run(runs[stage] / "checkpoints/step-000000002")
    assert not lost_keys(f"{stage} checkpoint", checkpoint)
    assert (checkpoint["status"], checkpoint["position"]["step"]) == ("checkpoint", 2)
    for name in ("metrics.jsonl", "samples.jsonl"):
        assert not lost_keys(f"{stage} {name}", *read_rows(runs[stage] / name))


@pytest.mark.parametrize("stage", STAGES)
def test_a_run_uses_the_defaults_of_the_flags_that_it_was_not_given(stage, steps, runs):
    given = {*steps[1][stage], "save_dir", "device", "dtype"}
    flags = [flag for flag in FLAGS if stage in flag["commands"].split() and "default" in flag]
    defaults = {flag["name"]: flag["default"] for flag in flags if given.isdisjoint({flag["name"], flag.get("alias")})}
    settings = read_run(runs[stage])["settings"]
    assert {name: settings[name] for name in defaults} == defaults


def test_a_training_alias_is_stored_under_the_name_of_its_flag(runs, tuned):
    settings = read_run(runs["distill"])["settings"]
    assert (settings["from_weight"], settings["teacher"]) == (str(tuned.parent / "pretrain"), str(tuned))
    assert read_run(runs["lora"])["settings"]["save_weight"] == "adapter"


def test_recipe_json_keeps_its_keys(runs):
    ledger = json.loads((runs["sft"].parent / "recipe.json").read_text(encoding="utf-8"))
    assert not lost_keys("recipe.json", ledger)


def test_a_reward_function_is_given_the_parameters_that_it_names(runs):
    calls = read_rows(runs["grpo"].parent / "calls.jsonl")
    assert calls
    for call in calls:
        question, *_, reply = call["messages"]
        assert call["prompt"].startswith("What is ")
        assert question == {"role": "user", "content": call["prompt"]}
        assert (reply["role"], reply["content"]) == ("assistant", call["reply"])
        assert call["answers"] == ["7"]
        assert isinstance(call["finished"], bool)


@pytest.mark.parametrize("stage", ["pretrain", "sft", "dpo", "prm", "grpo", "choice"])
def test_inspect_keeps_its_keys(stage, data):
    assert not lost_keys(f"inspect {stage}", printed_rows("inspect", data_path=data[stage], stage=stage)[0])


@pytest.mark.parametrize("task", ["bpb", "choice", "math", "toolcall", "preference", "steps"])
def test_eval_keeps_its_keys(task, data, runs):
    flags = {
        "bpb": {"data_path": data["pretrain"]},
        "choice": {"data_path": data["choice"]},
        "math": {"data_path": data["grpo"], "max_new_tokens": 4, "samples": 2, "tools": True, "prm": runs["prm"]},
        "toolcall": {"data_path": data["sft"], "max_new_tokens": 4},
        "preference": {"data_path": data["dpo"], "load_from": runs["reward"]},
        "steps": {"data_path": data["prm"], "load_from": runs["prm"]},
    }
    (row,) = printed_rows("eval", task=task, limit=4, **{"load_from": runs["sft"]} | flags[task])
    assert not lost_keys(f"eval {task}", row)
    assert row["task"] == task


def test_doctor_keeps_its_keys(monkeypatch):
    monkeypatch.setattr("kindling.app.commands.doctor.capacity.SPEED_PRESET", "1m")
    assert not lost_keys("doctor", json.loads(kindling("doctor --json", dtype="float32", compile=0).out))


def test_bench_keeps_its_keys(tuned):
    assert not lost_keys("bench serve", json.loads(kindling("bench serve --json", load_from=tuned, requests=10).out))


@pytest.mark.parametrize(
    ("route", "status"),
    [("/health", 200), ("/v1/models", 200), ("/v1/models/full_sft", 200), ("/v1/models/absent", 404)],
)
def test_the_server_describes_itself_with_the_same_keys(route, status, ask):
    found, text = ask(route)
    assert found == status
    assert not lost_keys(route, json.loads(text))


@pytest.mark.parametrize(
    ("route", "body"), [("/v1/completions", {"prompt": "Once"}), ("/v1/chat/completions", {"messages": exchange("Hi")})]
)
def test_the_server_replies_with_the_same_keys(route, body, ask):
    body = body | {"model": "full_sft", "max_tokens": 4, "temperature": 1, "seed": 0, "n": 4}
    body |= {"top_p": 0.9, "top_k": 5, "repetition_penalty": 1.1, "stop": ["END"]}
    status, text = ask(route, body)
    assert status == 200
    assert not lost_keys(route, json.loads(text))

    status, text = ask(route, body | {"stream": True, "stream_options": {"include_usage": True}})
    *events, last = [line.removeprefix("data: ") for line in text.splitlines() if line]
    assert (status, last) == (200, "[DONE]")
    assert not lost_keys(f"{route} stream", *map(json.loads, events))


def test_a_lost_route_would_be_noticed(ask):
    assert ask("/v1/never_offered")[0] == 404


def test_a_renamed_key_would_be_noticed(runs):
    run = read_run(runs["sft"])
    run["position"]["renamed"] = run["position"].pop("pass_rows")
    for stage in run["lineage"]["stages"]:
        del stage["stage"]
    assert lost_keys("sft run.json", run) == {"position.pass_rows", "lineage.stages[].stage"}
