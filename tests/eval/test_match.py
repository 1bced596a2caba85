import pytest

from kindling.eval.match import Counts, answer_kind, field_f1, greedy_replies, is_match, measure_match, reply_limit
from kindling.model import load
from kindling.text.renderer import Renderer
from support import exchange, tokenizer


@pytest.mark.parametrize(
    ("expected", "reply", "matches"),
    [
        ("yes", " yes\n", True),
        ("yes", "Yes", False),
        ("yes", "yes.", False),
        ("3.10", "3.1", False),
        ('{"a": 1, "b": [2, 3]}', '{\n "b":[2,3],"a":1.0}', True),
        ('{"a": "é"}', '{"a": "\\u00e9"}', True),
        ('{"a": [2, 3]}', '{"a": [3, 2]}', False),
        ('{"a": 1}', '{"a": true}', False),
        ('{"a": 1}', '{"a": "1"}', False),
        ('{"a": 1}', '{"a": 1, "b": null}', False),
        ('{"a": 1}', '```json\n{"a": 1}\n```', False),
        ('{"a": 0.1}', '{"a": 0.10000000000000000001}', False),
        ("{}", "no JSON", False),
        ("[not json]", "[not json]", True),
    ],
)
def test_text_matches_as_written_and_json_by_its_value(expected, reply, matches):
    assert is_match(expected, reply) is matches


@pytest.mark.parametrize(
    "reply", ['{"a": NaN}', '{"a": 1', "1", '"a"', "", "[" * 100_000, "[1e9999999999999999999]"], ids=range(7)
)
def test_only_a_whole_object_or_array_is_valid_json(reply):
    score = measure_match(['{"a": 1}'], [reply])
    assert (score.score, score.extras["valid_json"], score.extras["field_f1"]) == (0, 0, 0)


@pytest.mark.parametrize(
    ("answers", "kind"),
    [
        (["spam", "ham", "ham ", "spam"], "labels"),
        (["Paris", "Rome", "New York", "Paris"], "short"),
        (['{"a": 1}', "[1]", "{}"] * 3 + ["none"], "json"),
        (['{"a": 1, "b": 2, "c": 3, "d": 4}', "none"], "short"),
        (["The sky is blue because air scatters blue light."] * 4, "text"),
        (["天空是蓝色的，因为空气对蓝光的散射比对红光更强。"], "text"),
    ],
)
def test_the_kind_of_answer_is_recognized(answers, kind):
    assert answer_kind(answers) == kind


def test_labels_get_the_macro_f1_worked_out_on_paper():
    expected = ["a", "a", "a", "a", "b", "b", "c", "c"]
    score = measure_match(expected, ["a", "b", "b", "a\n", "b", "a", "c", "It is c"])
    # a: 2 right of 3 predicted and 4 expected. b: 1 of 3 and 2. c: 1 of 1 and 2.
    assert score.extras == pytest.approx({"macro_f1": (4 / 7 + 2 / 5 + 2 / 3) / 3, "unknown_label": 1 / 8})
    assert (score.details["kind"], score.n, score.score) == ("labels", 8, 0.5)
    assert (score.low, score.high) == pytest.approx((0.2152, 0.7848), abs=1e-4)
    assert [tuple(each.values()) for each in score.details["confusions"]] == [
        ("a", "b", 2),
        ("b", "a", 1),
        ("c", "It is c", 1),
    ]


def test_a_sample_knows_the_labels_of_the_whole_data():
    assert measure_match(["a", "b"], ["a", "c"]).details["kind"] == "short"
    score = measure_match(["a", "b"], ["a", "c"], all_answers=["a", "b", "c", "d"] * 2)
    assert score.extras == pytest.approx({"macro_f1": 1 / 3, "unknown_label": 0})


def test_json_gets_the_f1_by_field_worked_out_on_paper():
    expected, replies = zip(
        ('{"time": "7", "people": "2"}', '{"people":"2","time":"7"}'),
        ('{"time": "8", "people": "3"}', '{"time": "9", "people": "3", "mood": "good"}'),
        ('{"time": "9"}', "At nine."),
        ('{"time": null}', '{"people": "4"}'),
        strict=True,
    )
    score = measure_match(expected, replies)
    counts = {"time": Counts(3, 2, 1), "people": Counts(2, 3, 2), "(unexpected)": Counts(0, 1, 0)}
    assert score.details["fields"] == {name: each.with_rates() for name, each in counts.items()}
    time = score.details["fields"]["time"]
    assert (time["precision"], time["recall"], time["f1"]) == pytest.approx((1 / 2, 1 / 3, 2 / 5))
    assert score.score == 1 / 4
    assert score.extras == pytest.approx(
        {"valid_json": 3 / 4, "field_precision": 3 / 6, "field_recall": 3 / 5, "field_f1": 6 / 11}
    )


def test_nested_fields_and_the_items_of_an_array_each_count():
    expected = '{"guest": {"name": "Al", "age": 3}, "tags": ["x", "y"]}'
    assert list(measure_match([expected], [expected]).details["fields"]) == ["tags", "guest.name", "guest.age"]
    assert field_f1(expected, '{"guest": {"name": "Al"}, "tags": ["y", "y", "y"]}') == 2 * 2 / (4 + 4)
    assert field_f1("yes", "yes") == 0


def test_the_reply_limit_has_room_for_the_longest_answer_and_for_indented_json():
    def length(text):
        return len(tokenizer().encode(text))

    assert length("a longer label") < reply_limit(tokenizer(), ["a", "a longer label"]) < length("a longer label") + 8
    assert reply_limit(tokenizer(), ['{"a": 1, "b": 2}']) > length('{\n  "a": 1,\n  "b": 2\n}')


def test_greedy_replies_come_in_order_and_without_reasoning(parrot):
    model = load(parrot)
    prompts = [Renderer(model.tokenizer).prompt(exchange(text)) for text in ("ping", "think", "count", "ping")]
    assert greedy_replies(model, prompts, 40) == ["pong", "Done.", "one two END three", "pong"]
    assert greedy_replies(model, [], 40) == []
