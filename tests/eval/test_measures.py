import math

import numpy as np
import pytest

from kindling.eval.answers import matches_answers
from kindling.eval.statistics import pass_at_k, proportion, ratio, roc_auc
from kindling.eval.toolcalls import matches_schema
from kindling.text.messages import CALCULATOR

RIGHT = [
    "12",
    "12.0",
    "The answer is 12.",
    "3 * 4 = 12",
    "I had 5.\n#### 12\n",
    r"So $\boxed{12}$, of 20.",
    "It is $12. Bye!",
    "24/2",
    "先算3乘4。结果是12。",
    "3乘4，答案是12。",
]
WRONG = [
    "",
    "1",
    "112",
    "-12",
    "12.5",
    "11 or 12 or 13",
    "The answer is 12 or 13.",
    "12 - 3 = 9",
    "1,200",
    "结果是-12",
    r"\boxed{11} \boxed{12}",
    "Answer: 11\nAnswer: 12",
    "9" * 9000,
]


@pytest.mark.parametrize("reply", RIGHT + WRONG, ids=lambda reply: reply[:30])
def test_only_a_reply_that_commits_to_the_answer_is_right(reply):
    assert matches_answers(reply, ["12"]) == (reply in RIGHT)


def test_answers_may_be_large_negative_words_or_several():
    assert matches_answers("It costs $1,200.", ["1200"])
    assert matches_answers("The answer is −3", ["-3"])
    assert matches_answers("Answer: **Paris**.", ["paris"])
    assert matches_answers("They are 3 and 4.", ["4", "3"])
    assert not matches_answers("They are 3 and 44.", ["4", "3"])
    assert not matches_answers("10000000001", ["10000000000"])
    assert matches_answers("答案是-12。", ["-12"])


def test_several_answers_cannot_be_hit_by_saying_everything():
    assert not matches_answers(" ".join(map(str, range(20))), ["12", "7"])
    assert matches_answers("3 * 4 = 12, and 5 + 2 = 7.", ["12", "7"], question="What are 3 * 4 and 5 + 2?")
    assert not matches_answers("I know it is sunny.", ["no", "sunny"])
    assert matches_answers("No, it is sunny in New  York.", ["no", "new york"])


def test_statistics_match_figures_worked_out_on_paper():
    half = proportion("", [1] * 50 + [0] * 50)
    assert (half.low, half.high) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert proportion("", [1] * 10).low == pytest.approx(0.7225, abs=1e-4)
    assert [pass_at_k(k, 4, 1) for k in (1, 2, 4)] == pytest.approx([0.25, 0.5, 1])
    assert roc_auc([0.1, 0.5, 0.5, 0.9], [0, 0, 1, 1]).score == 3.5 / 4
    assert roc_auc([1, 2], [1, 1]) is None
    assert ratio("", [1, 3], [1, 1]).high == pytest.approx(2 + 1.96 * math.sqrt(2) / math.sqrt(2), abs=1e-3)


def test_the_auc_interval_holds_the_truth_about_19_times_in_20():
    rng, labels, truth = np.random.default_rng(0), np.arange(200) % 4 > 0, 0.5 * (1 + math.erf(0.5))
    areas = [roc_auc(rng.normal(labels), labels) for _ in range(500)]
    assert np.mean([area.low <= truth <= area.high for area in areas]) == pytest.approx(0.95, abs=0.03)


def test_arguments_are_valid_only_if_they_fit_the_schema():
    arguments = [{"expression": "1"}, {}, {"expression": 1}, {"expression": "1", "other": 2}]
    assert [matches_schema(value, CALCULATOR["function"]["parameters"]) for value in arguments] == [
        True,
        False,
        False,
        False,
    ]
    assert [
        matches_schema([value], {"items": {"type": "number", "enum": [1, 2.5]}}) for value in (1, 2.5, 3, True)
    ] == [
        True,
        True,
        False,
        False,
    ]
