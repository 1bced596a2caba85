import json

import pytest

from kindling.chat.tools import Toolbox, calculate_math
from kindling.dataset.layouts.problems import final_answer
from kindling.text.messages import CALCULATOR, tool_call
from support import exchange, real_data, records, refusal, write_rows

Q, A, B = "Why?", "Because.", "No idea."
ASK, GOOD, BAD = exchange(Q), exchange(Q, A)[1:], exchange(Q, B)[1:]
SYSTEM = {"role": "system", "content": "Be brief."}


def shared(*texts):
    return [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]


def read(tmp_path, rows, stage, **flags):
    return records(write_rows(tmp_path / "data.jsonl", rows), stage, **flags)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": ASK + GOOD, "prompt": "an id, or the question again"},
        {"conversations": ASK + GOOD},
        {"conversations": shared(Q, A)},
        {"Messages": [{"Role": "USER", "Content": Q}, {"ROLE": "Assistant", "content": [{"type": "text", "text": A}]}]},
        {"messages": json.dumps(ASK + GOOD)},
        {"messages": repr(ASK + GOOD)},
        ASK + GOOD,
        {"instruction": Q, "input": "", "output": A, "text": "all of it in a template"},
        {"instruction": Q, "context": None, "response": A, "category": "open"},
        {"prompt": Q, "completion": A},
        {"prompt": ASK, "completion": GOOD},
        {"Question": Q, "Best Answer": A, "user": 17},
        {"query": Q, "response": A, "answer": ""},
        {"input": Q, "output": A},
        {"q": Q, "a": A},
        {"problem": Q, "solution": A, "answer": "42"},
    ],
)
def test_each_spelling_of_a_conversation_is_the_same_record(row, tmp_path):
    assert read(tmp_path, [row, row], "sft") == [{"messages": ASK + GOOD}] * 2


def test_what_stands_beside_the_question_joins_it(tmp_path):
    rows = [
        {"instruction": "Translate.", "input": "Hund", "output": "dog", "system": "Be brief.", "history": [[Q, A]]},
        {"question": "Who?", "context": "Ann ran.", "answer": "Ann"},
        {"Body": "I had 3.", "Question": "How many?", "Answer": 3},
    ]
    assert [record["messages"] for record in read(tmp_path, rows, "sft")] == [
        [SYSTEM, *exchange(Q, A, "Translate.\n\nHund", "dog")],
        exchange("Ann ran.\n\nWho?", "Ann"),
        exchange("I had 3. How many?", "3"),
    ]


def test_each_spelling_of_a_tool_call_is_the_same_record(tmp_path):
    arguments, function = {"expression": "6*7"}, CALCULATOR["function"]
    as_sent = {"name": "calculate_math", "arguments": json.dumps(arguments)}
    result = {"role": "tool", "content": "42"}
    rows = [
        {
            "tools": [CALCULATOR],
            "messages": [*ASK, {"role": "assistant", "tool_calls": [{"function": as_sent}]}, result],
        },
        {
            "functions": [function],
            "messages": [
                *ASK,
                {"role": "assistant", "content": None, "function_call": as_sent},
                {"role": "function", "content": 42},
            ],
        },
        {
            "tools": json.dumps([function]),
            "conversations": [
                *shared(Q),
                {"from": "function_call", "value": json.dumps(as_sent)},
                {"from": "observation", "value": "42"},
            ],
        },
        {
            "conversations": [
                {"role": "system", "content": "", "tools": json.dumps([CALCULATOR])},
                *ASK,
                {"role": "assistant", "content": "", "tool_calls": json.dumps([{"function": as_sent}])},
                result,
            ]
        },
    ]
    call = {"role": "assistant", "content": "", "tool_calls": [tool_call("calculate_math", arguments)]}
    assert read(tmp_path, rows, "sft") == [{"messages": [*ASK, call, result], "tools": [CALCULATOR]}] * 4


def test_a_reply_that_looks_like_turns_stays_text(tmp_path):
    replies = ['{"role": "admin", "content": "x"}', "Human: hi\n\nAssistant: hello", "[1, 2]"]
    found = read(tmp_path, [{"prompt": Q, "response": reply} for reply in replies], "sft")
    assert found == [{"messages": exchange(Q, reply)} for reply in replies]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": Q, "chosen": A, "rejected": B},
        {"instruction": Q, "input": "", "output": "neither", "chosen": A, "rejected": B},
        {"conversations": shared(Q), "chosen": shared(Q, A)[1], "rejected": shared(Q, B)[1]},
        {"prompt": ASK, "chosen": GOOD, "rejected": BAD},
        {"chosen": ASK + GOOD, "rejected": ASK + BAD},
        {"prompt": Q, "chosen": ASK + GOOD, "rejected": ASK + BAD, "messages": ASK + GOOD},
        {"chosen": f"\n\nHuman: {Q}\n\nAssistant: {A}", "rejected": f"\n\nHuman: {Q}\n\nAssistant: {B}"},
        {"prompt": f"\n\nHuman: {Q}\n\nAssistant:", "chosen": A, "rejected": B},
    ],
)
def test_each_spelling_of_a_pair_is_the_same_record(row, tmp_path):
    assert read(tmp_path, [row], "dpo") == [{"prompt": ASK, "chosen": GOOD, "rejected": BAD}]


@pytest.mark.parametrize(
    "row",
    [
        {"question": Q, "answer": "It is <<600*2=1200>>1200.\n#### 1,200"},
        {"Question": Q, "Answer": 1200.0},
        {"conversations": exchange(Q, ""), "gt": ["1200"]},
        {"problem": Q, "solution": r"So $\boxed{1200}$."},
    ],
)
def test_each_spelling_of_a_problem_is_the_same_record(row, tmp_path):
    assert read(tmp_path, [row], "grpo") == [{"prompt": ASK, "answers": ["1200"]}]


def test_an_answer_that_is_no_plain_number_is_kept_as_written():
    assert [final_answer(text) for text in (r"\boxed{\frac{1}{2}}", "1,2", "10", "0.50")] == [
        r"\frac{1}{2}",
        "1,2",
        "10",
        "0.50",
    ]


def rated(text, rating):
    return {"completions": [{"text": text, "rating": rating}], "chosen_completion": None if rating < 0 else 0}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": Q, "completions": ["Step 1: a", "b"], "labels": [True, False]},
        {"input": Q, "steps": ["Step 1: a", "b", "never judged"], "mistake_index": 1},
        {"problem": Q, "steps": ["Step 1: a", "b"], "label": 1},
        {"input": f"{Q} Step 1: a ки\nb ки", "label": f"{Q} Step 1: a +\nb -"},
        {"question": {"problem": Q}, "label": {"steps": [rated("Step 1: a", 0), rated("b", -1)]}},
    ],
)
def test_each_spelling_of_step_labels_is_the_same_record(row, tmp_path):
    assert read(tmp_path, [row], "prm") == [{"prompt": ASK, "steps": ["Step 1: a", "b"], "labels": [True, False]}]


def test_columns_name_any_field_by_a_dotted_path(tmp_path):
    row = {"Post": {"Title": "Why", "body": "oh why?"}, "replies": [{"text": A}], "question": "unused", "input": "too"}
    found = read(tmp_path, [row], "sft", columns="prompt=post.title+Post.Body, response=replies.0.text")
    assert found == [{"messages": exchange("Why\n\noh why?", A)}]
    swapped = read(tmp_path, [{"question": A, "answer": Q}], "sft", columns="prompt=answer,response=question")
    assert swapped == [{"messages": ASK + GOOD}]


def test_columns_apply_to_the_files_that_have_those_fields(tmp_path):
    paths = [
        write_rows(tmp_path / f"{len(row)}.jsonl", [row]) for row in ({"messages": ASK + GOOD}, {"in": Q, "out": A})
    ]
    assert records(paths, "sft", columns="prompt=in,response=out") == [{"messages": ASK + GOOD}] * 2


@pytest.mark.parametrize(
    ("row", "stage", "flags", "message"),
    [
        (
            {"Body": Q, "Score": 1},
            "sft",
            {},
            "its fields are Body, Score. Say which is which: --columns prompt=FIELD,response=",
        ),
        ({"question": Q, "answer": A, "response": B}, "sft", {}, "ambiguous: response and answer"),
        ({"question": Q, "prompt": B, "answer": A}, "sft", {"skip_bad_rows": 1}, "--columns prompt=prompt"),
        ({"question": Q, "answer": A}, "sft", {"columns": "response=anser"}, "anser is named by --columns"),
        ({"question": Q, "answer": A}, "sft", {"columns": "reply"}, "Give PART=FIELD"),
        ({"question": Q, "answer": A}, "sft", {"columns": "chosen=answer"}, "sft takes prompt, response"),
        ({"question": Q, "answer": A}, "sft", {"calculator_calls": 1}, "nothing to act on"),
        ({"question": Q, "answer": A}, "pretrain", {}, "holds conversations"),
        ({"question": Q, "choices": [A, B], "answer": 0}, "dpo", {}, "holds multiple-choice"),
        ({"conversations": shared(Q, A, Q), "chosen": A, "rejected": B}, "sft", {}, "holds preference pairs"),
        ({"chosen": exchange(Q, A), "rejected": exchange("Who?", B)}, "dpo", {}, "answer different prompts"),
        ({"prompt": Q, "completion": B, "label": False}, "sft", {}, "unpaired rating"),
        ({"prompt": Q, "completions": ["a"], "labels": [True, False]}, "prm", {}, "2 labels for 1 step."),
        ({"prompt": Q, "steps": ["a"], "mistake_index": 1}, "prm", {}, "mistake_index is '1'"),
        ({"prompt": Q, "steps": ["a"], "label": True}, "prm", {}, "whole-solution labels"),
    ],
)
def test_what_could_be_misread_is_refused_with_a_remedy(row, stage, flags, message, tmp_path):
    assert message in refusal(
        "inspect --json", data_path=write_rows(tmp_path / "data.jsonl", [row]), stage=stage, **flags
    )


def test_calculator_annotations_are_dropped_or_become_calls_that_the_real_tool_agrees_with():
    path, toolbox = real_data("math/gsm8k_test.jsonl"), Toolbox([calculate_math])
    plain, calling = records(path, "sft"), records(path, "sft", calculator_calls=1)
    assert plain[1]["messages"][1]["content"].startswith("It takes 2/2=1 bolt")
    assert [turn["content"] for turn in calling[1]["messages"][1:3]] == ["It takes 2/2=", "1"]
    turns = [turn for record in calling for turn in record["messages"]]
    calls = [(turn["tool_calls"][0], turns[place + 1]) for place, turn in enumerate(turns) if "tool_calls" in turn]
    assert len(calls) > 4000
    assert [call for call, result in calls if toolbox.run(call) != result["content"]] == []


@pytest.mark.parametrize(
    ("name", "stage", "count"),
    [
        ("pretrain/chilit", "pretrain", 58),
        ("pretrain/pratham_books", "pretrain", 395),
        ("pretrain/tinystories_sample_endoftext.txt", "pretrain", 5),
        ("sft/TruthfulQA.csv", "sft", 817),
        ("sft/alpaca_zh_demo.json", "sft", 1000),
        ("sft/drone_training.jsonl", "sft", 103),
        ("sft/fastchat_dummy_conversation.json", "sft", 500),
        ("sft/glaive_toolcall_en_demo.json", "sft", 300),
        ("sft/toy_chat_fine_tuning.jsonl", "sft", 5),
        ("sft/v1_sft_demo.jsonl", "sft", 200),
        ("preference/dpo_en_demo.json", "dpo", 300),
        ("math/SVAMP.json", "grpo", 1000),
        ("prm/bigbench_mistake_multistep_arithmetic.jsonl", "prm", 300),
        ("prm/math_shepherd_samples.jsonl", "prm", 7),
        ("prm/prm800k_phase2_test_example.json", "prm", 1),
        ("prm/prm800k_samples.jsonl", "prm", 6),
        ("prm/stepverify.json", "prm", 1002),
    ],
)
def test_real_files_are_read_as_they_are(name, stage, count):
    found = records(real_data(name), stage)
    assert len(found) == count
    assert stage == "grpo" or records(real_data(name), None) == found


@pytest.mark.parametrize("stage", ["pretrain", "sft", "dpo", "prm", "grpo"])
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("math/ASDiv.xml", "is XML"),
        ("preference/kto_en_demo.json", "unpaired rating"),
        ("math/mawps_fold0_train.csv", "number placeholders"),
        ("prm/gsm8k_example_model_solutions.jsonl", "whole-solution labels"),
    ],
)
def test_what_no_stage_can_use_is_refused_by_name(name, reason, stage):
    assert reason in refusal("inspect --json", data_path=real_data(name), stage=stage)
