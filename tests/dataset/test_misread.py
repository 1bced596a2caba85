"""What a row says beside its prompt and its reply is taught, or the row is refused. It is never silently lost."""

import json
from pathlib import Path
from unicodedata import normalize

import pytest

from kindling.text.messages import CALCULATOR, tool_call
from support import exchange, kindling, records, refusal, write_rows

FAULTS = Path(__file__).parent / "faults"
ROW = {"question": "Why?", "answer": "Because."}
CHAT = {"messages": exchange("Why?", "Because.")}


@pytest.fixture
def data(tmp_path):
    return lambda *rows: write_rows(tmp_path / "a.jsonl", rows)


def replies(path, **flags):
    return [record["messages"][-1]["content"] for record in records(path, None, **flags)]


@pytest.mark.parametrize("stage", ["sft", "grpo"])
def test_replies_that_are_labeled_bad_are_refused(stage):
    assert "unpaired rating" in refusal("inspect --json", data_path=FAULTS / "rated-answers.jsonl", stage=stage)


@pytest.mark.parametrize("row", [ROW, CHAT])
@pytest.mark.parametrize(
    ("name", "good", "bad"), [("label", 1, 0), ("Rating", "thumbs up", "Thumbs down"), ("is_good", True, False)]
)
def test_any_spelling_of_a_bad_rating_is_refused(row, name, good, bad, data):
    assert "line 2: the record is an unpaired" in refusal(
        "inspect", data_path=data(row | {name: good}, row | {name: bad})
    )
    assert records(data(row | {name: good}), "sft") == [CHAT]


def test_a_category_and_a_class_are_no_ratings(data):
    assert records(data(*(ROW | {"label": number} for number in range(3))), "sft") == [CHAT] * 3
    assert replies(data({"text": "Awful.", "label": "bad"})) == ["bad"]
    assert records(data(ROW | {"label": "bad"}), "sft", columns="response=answer") == [CHAT]


@pytest.mark.parametrize(
    "source",
    [
        "img_llava.jsonl",
        "img_col.csv",
        "img_parts.jsonl",
        CHAT | {"videos": ["a.mp4"]},
        ROW | {"image": {"bytes": None, "path": "a.JPG"}},
        {"text": "A meme.", "label": "funny", "img": "https://example.com/7"},
        {"messages": exchange("<image>\nWhat is it?", "A cat.")},
        {"messages": [{"role": "user", "content": "What is it?", "images": ["AAAA"]}, CHAT["messages"][1]]},
    ],
)
def test_a_prompt_that_comes_with_a_picture_is_refused(source, data):
    path = FAULTS / source if isinstance(source, str) else data(source)
    assert "only text can be used" in refusal("inspect --json", data_path=path, stage="sft")


def test_text_that_needs_no_picture_is_read(data):
    assert records(data(ROW | {"image": ""}, ROW | {"image": "nginx:1.2"}), "sft") == [CHAT] * 2
    assert replies(data({"question": "What does <image> do in SVG?", "answer": "It embeds."})) == ["It embeds."]
    assert records(data({"text": "A story.", "image": "a.png"}), None) == [{"text": "A story."}]


def test_an_empty_list_of_labels_is_taught(data):
    assert replies(FAULTS / "multilabel-empty.jsonl")[:3] == ['["late"]', '["late","broken"]', "[]"]
    assert replies(data({"prompt": "a", "output": []}, {"prompt": "b", "output": [{"x": 1}]})) == ["[]", '[{"x":1}]']
    assert replies(data({"text": "a", "labels": [" late ", "a b "]})) == ['["late","a b"]']
    for other in ("Yes.", CHAT["messages"][1:]):
        assert len(replies(data({"prompt": "a", "output": []}, {"prompt": "b", "output": other}))) == 1


def test_a_column_for_each_label_gives_a_json_array(tmp_path):
    assert replies(FAULTS / "multilabel-onehot.csv")[:3] == ['["late"]', '["broken","late"]', "[]"]
    path = tmp_path / "a.csv"
    path.write_text("id,Body,Late delivery,question\n0,Slow.,x,\n1,When?,X,1.00\n2,Fine.,,\n")
    assert replies(path) == ['["Late delivery"]', '["Late delivery","question"]', "[]"]
    assert records(path, "sft", columns="prompt=Body") == records(path, None)


def test_label_columns_do_not_hide_a_stray_value_or_other_text(data):
    row = {"text": "Slow.", "late": 1, "broken": 0}
    assert "late is '2'" in refusal("inspect --json", data_path=data(*[row] * 5, row | {"late": 2}), stage="sft")
    assert "Name it: --columns prompt=" in refusal("inspect", data_path=data({"note": "Slow.", "late": 1, "broken": 0}))
    path = data(row | {"subject": "It came too late"})
    assert "subject is left unused" in refusal("inspect --json", data_path=path, stage="sft")


def test_documents_with_a_few_flags_stay_documents(data):
    row = {"text": "A story.", "id": 7, "url": "u", "is_long": False, "is_copy": True}
    assert records(data(row), None) == [{"text": "A story."}]


def test_hermes_tools_are_rendered_once(files):
    path = FAULTS / "hermes-tools.jsonl"
    record = records(path, "sft")[0]
    assert [turn["content"] for turn in record["messages"][::3]] == [
        "You can call the functions listed here.",
        '{"count": 0}',
    ]
    assert record["messages"][2]["tool_calls"] == [tool_call("stock_level", {"item": "kettle"})]
    shown = kindling("inspect", data_path=path, tokenizer=files / "tokenizer", rows=1).out
    assert (shown.count("<tool_call>"), shown.count("<tools>"), len(record["tools"])) == (1, 0, 1)


def test_tools_in_text_that_qwens_template_wrote_are_read(data):
    call = '<tool_call>\n{"name": "calculate_math", "arguments": {"expression": "1"}}\n</tool_call>'
    system = f"Signatures are in <tools></tools> tags:\n<tools>\n{json.dumps(CALCULATOR)}\n</tools>"
    turns = [("system", system), ("user", "Go."), ("assistant", f"{call}\n{call}")]
    turns += [("user", "<tool_response>\n1\n</tool_response>\n" * 2), ("assistant", "1")]
    (record,) = records(data({"text": "".join(f"<|im_start|>{r}\n{text}<|im_end|>\n" for r, text in turns)}), "sft")
    assert [turn["role"] for turn in record["messages"]] == ["user", "assistant", "tool", "tool", "assistant"]
    assert (record["tools"], len(record["messages"][1]["tool_calls"])) == ([CALCULATOR], 2)
    assert replies(data({"question": "Show the format.", "answer": call})) == [call]


def test_a_column_of_reasoning_is_trained_as_reasoning(data):
    path = FAULTS / "reasoning-column.csv"
    thought = "One kettle is 3 coins, so I multiply 3 by four and get 12."
    reply = records(path, None)[0]["messages"][1]
    assert reply == {"role": "assistant", "content": "12 coins.", "reasoning_content": thought}
    assert "reasoning_content" not in records(path, None, columns="response=output")[0]["messages"][1]
    (named,) = records(data(ROW | {"why": "<think>So.</think>"}), None, columns="reasoning=why")
    assert named["messages"][1]["reasoning_content"] == "So."
    assert records(data(CHAT | {"reasoning": "off"}), None) == [CHAT]


def test_a_labels_unicode_forms_are_one_label(data):
    composed, decomposed = (normalize(form, "café") for form in ("NFC", "NFD"))
    path = FAULTS / "labels-nfd.csv"
    assert (
        set(replies(path)) == {record["answers"][0] for record in records(path, "grpo")} == {composed, "shop", "shop."}
    )
    assert replies(data({"q": "a", "a": decomposed}, {"q": "b", "a": composed})) == [composed] * 2
    found = replies(data({"text": "a", "labels": [composed]}, {"text": "b", "labels": ["x", decomposed]}))
    assert json.loads(found[1]) == ["x", composed]
    assert replies(data({"text": "a", "label": decomposed})) == [decomposed]


@pytest.mark.parametrize(("first", "joined"), [("Translate", "Translate\ncat"), ("Translate: ", "Translate: cat")])
def test_text_parts_are_kept_apart(first, joined, data):
    parts = [{"type": "text", "text": text} for text in (first, "cat")]
    assert records(data({"messages": exchange(parts, "chat")}), "sft") == [{"messages": exchange(joined, "chat")}]


def test_replies_that_are_answers_can_be_reinforced(data):
    assert records(FAULTS / "rl-alpaca.jsonl", "grpo")[0] == {"prompt": exchange("What is 0 plus 2?"), "answers": ["2"]}
    chats = [{"messages": exchange("Why?", reply)} for reply in ("New York", r"So it is \boxed{4}.", "It is 4.")]
    assert [record["answers"] for record in records(data(*chats), "grpo")] == [["New York"], ["4"], []]
    mostly_prose = data(chats[0], chats[2], chats[2])
    assert [record["answers"] for record in records(mostly_prose, "grpo")] == [[]] * 3
