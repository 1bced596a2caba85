"""Ordinary files that are easy to misread give the right records, or a question."""

import json
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kindling.dataset.files import json_rows
from support import exchange, kindling, records, refusal, write_rows

FAULTS = Path(__file__).parent / "faults"
QUIZ = [("Capital of France?\nA. London\nB. Paris\nC. Rome\nD. Oslo", "B"), ("2+2?\nA. 3\nB. 5\nC. 4\nD. 6", "C")]
EXPECTED = {
    "quiz_abcd.csv": QUIZ,
    "quiz_mmlu.csv": QUIZ,
    "support_log.csv": [
        ("How do I reset my password?", "Click Forgot password."),
        ("Where is my order?", "It ships tomorrow."),
    ],
    "json-answer.jsonl": [
        ("Give the JSON for a user turn", '{"role": "user", "content": "hi"}'),
        ('{"role":"admin"} means?', "ok"),
        ("Give the JSON for an assistant turn", '{"role": "assistant", "content": "hi"}'),
    ],
    "macroman-es.csv": [("Cuándo?", "Mañana en la estación")],
    "squad.jsonl": [("Ann wrote.\n\nWho?", "Ann")],
    "pandas-cols.json": [("Hi?", "Hello"), ("Who?", "Ann")],
    "folder_readme_table": [("J?", "j")],
    "folder_with_metadata": [("J?", "j")],
}
ROWS = [{"question": "Hi?", "answer": "Hello"}, {"question": "Who?", "answer": "Ann"}]
CHATS = [{"messages": exchange(*row.values())} for row in ROWS]


def save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


@pytest.mark.parametrize("name", EXPECTED)
def test_a_file_is_read_as_it_was_meant(name):
    assert records(FAULTS / name, None) == [{"messages": exchange(*pair)} for pair in EXPECTED[name]]


def test_a_number_is_kept_as_it_is_written():
    written = re.findall(r'"answer":(.*)}', (FAULTS / "numeric.jsonl").read_text())
    found = [record["messages"][1]["content"] for record in records(FAULTS / "numeric.jsonl", "sft")]
    assert found == [text.strip('"') for text in written[:7]]
    assert found[:2] == ["3.50", "3.10"]


def test_a_row_that_could_be_the_header_is_asked_about():
    path = FAULTS / "opposites.csv"
    said = refusal("inspect --json", data_path=path)
    assert ("could be line 1 or line 5" in said, "--columns" in said) == (True, True)
    found = records(path, "sft", columns="prompt=word,response=opposite")
    assert [record["messages"][0]["content"] for record in found] == ["hot", "big", "up", "question", "day"]


def test_rows_above_the_header_are_mentioned(tmp_path):
    path = save(tmp_path / "a.csv", "Questions, and answers\nquestion,answer\nHi?,Hello\n")
    assert "the header is line 2" in kindling("inspect --json", data_path=path).err


def test_a_turn_marked_as_not_trained_is_masked():
    found = records(FAULTS / "turn-not-trained.jsonl", "sft")
    assert [[turn.get("weight") for turn in record["messages"]] for record in found] == [[None, 0, None, None]] * 4


@pytest.mark.parametrize(
    "row",
    [
        {"text": "<|im_start|>user\nHi?<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"},
        {"text": "<bos><start_of_turn>user\nHi?<end_of_turn>\n<start_of_turn>model\nHello<end_of_turn>\n"},
        {"text": "<|user|>\nHi?</s>\n<|assistant|>\nHello</s>"},
        {"text": "<s>[INST] Hi? [/INST] Hello </s>"},
        {
            "text": "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nHi?<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\nHello<|eot_id|>"
        },
        {"prompt": "<|im_start|>user\nHi?<|im_end|>\n<|im_start|>assistant\n", "completion": "Hello<|im_end|>"},
    ],
)
def test_text_that_a_chat_template_wrote_is_a_conversation(row, tmp_path):
    assert records(write_rows(tmp_path / "a.jsonl", [row]), None) == CHATS[:1]


def test_text_that_a_chat_template_wrote_is_not_pretrained_on():
    assert "Use it for sft" in refusal("inspect --json", data_path=FAULTS / "chatml-text.jsonl", stage="pretrain")


def test_tools_survive_arrow():
    clean = records(FAULTS / "tools.jsonl", "sft")
    assert records(FAULTS / "json-type.parquet", "sft") == clean
    assert records(FAULTS / "tools-null-padded.jsonl", "sft") == clean
    assert records(FAULTS / "json-type-tools.parquet", "sft")[0]["tools"] == clean[0]["tools"]


def test_both_sides_of_a_pair_lose_their_padded_arguments(tmp_path):
    tools = [{"name": "find", "parameters": {"properties": {"floor": {"type": "integer"}, "room": {"type": "string"}}}}]
    chosen, rejected = (
        [{"role": "assistant", "tool_calls": [{"name": "find", "arguments": {"floor": floor, "room": None}}]}]
        for floor in (1, 2)
    )
    row = {"tools": tools, "prompt": "Go.", "chosen": chosen, "rejected": rejected}
    (found,) = records(write_rows(tmp_path / "a.jsonl", [row]), "dpo")
    arguments = [found[side][0]["tool_calls"][0]["function"]["arguments"] for side in ("chosen", "rejected")]
    assert arguments == [{"floor": 1}, {"floor": 2}]


def test_a_null_argument_that_the_tool_allows_is_kept(tmp_path):
    properties = {"room": {"type": ["string", "null"], "default": None}, "floor": {"type": "integer"}}
    tools = [{"name": "find", "parameters": {"properties": properties}}]
    call = {"role": "assistant", "tool_calls": [{"name": "find", "arguments": {"room": None, "floor": None}}]}
    (found,) = records(
        write_rows(tmp_path / "a.jsonl", [{"tools": tools, "messages": [*exchange("Go."), call]}]), "sft"
    )
    assert found["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"room": None}
    assert found["tools"][0]["function"] == tools[0]


@pytest.mark.parametrize(("name", "result"), [("ipython-role", "shed"), ("tool-list-result", '[{"room": "shed"}]')])
def test_a_tools_result_is_read(name, result):
    assert records(FAULTS / f"{name}.jsonl", "sft")[0]["messages"][2] == {"role": "tool", "content": result}


def test_an_empty_question_is_skipped_and_counted(tmp_path):
    outcome = kindling(
        "inspect --json", data_path=[FAULTS / "empty-user.jsonl", write_rows(tmp_path / "a.jsonl", ROWS)]
    )
    assert (len(outcome.out.splitlines()), "1 skipped for having no prompt" in outcome.err) == (2, True)


def test_metadata_and_earlier_output_are_passed_over_and_listed(tmp_path):
    shutil.copy(FAULTS / "folder_readme_table/README.md", tmp_path)
    shutil.copy(FAULTS / "folder_with_metadata/dataset_info.json", tmp_path)
    write_rows(tmp_path / "faq.jsonl", ROWS)
    save(tmp_path / "out/lora/run.json", "{}")
    save(tmp_path / "out/lora/samples.jsonl", '{"prompt": "Hi?", "reply": "garbled"}')
    outcome = kindling("inspect --json", data_path=".")
    assert list(map(json.loads, outcome.out.splitlines())) == CHATS
    assert all(name in outcome.err for name in ("README.md", "dataset_info.json", "lora"))


def test_a_readme_is_text_only_among_other_notes(tmp_path):
    save(tmp_path / "README.md", "About.")
    save(tmp_path / "a.md", "A note.")
    assert records(tmp_path, "pretrain") == [{"text": "About."}, {"text": "A note."}]
    write_rows(tmp_path / "b.jsonl", [{"text": "A row."}])
    assert records(tmp_path, "pretrain") == [{"text": "A note."}, {"text": "A row."}]


@pytest.mark.parametrize(
    "value",
    [
        {"0": ROWS[0], "1": ROWS[1]},
        {"question": ["Hi?", "Who?"], "answer": ["Hello", "Ann"]},
        {"columns": ["question", "answer"], "index": [0, 1], "data": [["Hi?", "Hello"], ["Who?", "Ann"]]},
    ],
)
def test_each_way_that_pandas_writes_json_gives_the_rows(value, tmp_path):
    assert records(save(tmp_path / "a.json", json.dumps(value)), None) == CHATS


def test_squads_own_nesting_gives_a_row_for_each_question(tmp_path):
    questions = [{"question": row["question"], "answers": [{"text": row["answer"], "answer_start": 0}]} for row in ROWS]
    path = save(tmp_path / "a.json", json.dumps({"data": [{"paragraphs": [{"context": "Text.", "qas": questions}]}]}))
    assert records(path, None) == [{"messages": exchange(f"Text.\n\n{q}", a)} for q, a in map(dict.values, ROWS)]


@pytest.mark.parametrize("indent", [None, 1])
def test_a_wrapper_may_be_larger_than_any_record(indent, tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_RECORD_CHARS", 500)
    monkeypatch.setattr(json_rows, "BLOCK_SIZE", 100)
    text = json.dumps({"version": [1], "data": ROWS * 50, "end": True}, indent=indent)
    assert records(save(tmp_path / "a.json", text), None) == CHATS * 50
    assert "ends before" in refusal("inspect --json", data_path=save(tmp_path / "a.json", text[:-1]))


def test_arrow_files_give_what_json_does(tmp_path):
    table = pa.Table.from_pylist(ROWS)
    for write in (pa.ipc.new_file, pa.ipc.new_stream):
        with write(tmp_path / "a.arrow", table.schema) as writer:
            writer.write_table(table)
        assert records(tmp_path / "a.arrow", None) == CHATS
    saved = pa.ipc.open_stream(next((FAULTS / "save-to-disk").glob("*.arrow")).read_bytes()).read_all().to_pylist()
    assert records(FAULTS / "save-to-disk", None) == records(write_rows(tmp_path / "a.jsonl", saved), None)
    assert "cut-off Arrow" in refusal("inspect --json", data_path=save(tmp_path / "a.arrow", "no"))


def test_a_class_that_is_stored_as_a_number_is_read_by_its_name(tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["bad", "good"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"text": ["Fine.", "Unlabeled."], "label": [1, -1]}, metadata=metadata), "a.parquet")
    assert records("a.parquet", None) == [{"messages": exchange("Fine.", "good")}]
