import math
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kindling.chat import safe_math_eval
from kindling.chat.calculator import CONSTANTS, FUNCTIONS
from support import read_rows, real_data

EXACT = {
    "2**100": 1267650600228229401496703205376,
    "sqrt(16)": 4,
    "math.sqrt(16)": 4,
    "2^10": 1024,
    "2*3^2": 18,
    "-2^2": -4,
    "2^3^2": 512,
    "3×4÷2−1": 5,
    "（1+2）*3": 9,
    "１２＋３": 15,
    "1,234*2": 2468,
    "max(1,234)": 234,
    "max(1,000, 7)": 1000,
    "sqrt(10,000)": 100,
    "007*2": 14,
    "10**30/10": 10**29,
    "7 % 4": 3,
    "50% of 80": 40,
    "2(3+4)": 14,
    "5!": 120,
    "3² + 4²": 25,
    "$1,200.50 - $0.50 =": 1200,
}


@pytest.mark.parametrize(("expression", "value"), EXACT.items())
def test_it_reads_what_people_and_models_write(expression, value):
    assert safe_math_eval(expression) == value


def test_compound_interest_and_constants():
    assert safe_math_eval("(1+0.04/12)**360") == pytest.approx(3.3135, abs=1e-4)
    assert safe_math_eval("math.pi") == safe_math_eval("π") == math.pi


@pytest.mark.parametrize(
    "expression",
    [
        *("9**9**9", "((7**60)**60)**60", "floor(7.5)**floor(1e8)", "round(5,-10**8)", "factorial(10**6)"),
        *("comb(10**9, 10**8)", "perm(10**9, 10**8)", "10**999*10**999", "1e308*10", "-" * 900 + "1"),
        pytest.param("(" * 5000 + "1" + ")" * 5000, id="5,000 brackets"),
        pytest.param("(" * 100 + "1" + ")" * 100, id="100 brackets"),
    ],
)
def test_too_much_is_refused_with_the_limit_named(expression):
    with pytest.raises(ValueError, match=r"limit of (about )?\d"):
        safe_math_eval(expression)


@pytest.mark.parametrize(
    ("expression", "message"),
    [("1/0", "division by zero"), ("(-8)**0.5", "not a real number"), ("sqrt(-1)", "sqrt is not defined")],
)
def test_an_undefined_result_gets_a_short_error(expression, message):
    with pytest.raises(ValueError, match=message) as caught:
        safe_math_eval(expression)
    assert len(str(caught.value)) < 80


@pytest.mark.parametrize(
    "expression",
    [
        *("x", "True", "(1).real", "math.__dict__", "'a'*3", "[1]", "lambda: 1", "[n for n in (1, 2)]", "", "1,2"),
        *("round(1.5, ndigits=1)", "1 if 1 else 2", "0x10", "1j", "sqrt", "open('made', 'w')", "1 2", 5, None),
    ],
)
def test_anything_but_arithmetic_is_refused(expression, tmp_path):
    with pytest.raises(ValueError, match=r"\w"):
        safe_math_eval(expression)
    assert not any(tmp_path.iterdir())


def test_it_works_in_a_thread_and_without_alarms(monkeypatch):
    for name in ("SIGALRM", "alarm", "setitimer"):
        monkeypatch.delattr(signal, name, raising=False)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(safe_math_eval, EXACT)) == list(EXACT.values())
        assert "limit" in str(pool.submit(safe_math_eval, "9**9**9").exception())


def test_it_agrees_with_every_calculator_mark_in_gsm8k():
    answers = (row["answer"] for row in read_rows(real_data("math/gsm8k_train.jsonl")))
    marks = [mark for answer in answers for mark in re.findall(r"<<(.*?)=(.*?)>>", answer)]
    assert len(marks) > 23_000
    assert [mark for mark in marks if not math.isclose(safe_math_eval(mark[0]), Fraction(mark[1]), abs_tol=1e-9)] == []


NUMBERS = st.one_of(st.integers(-(10**20), 10**20), st.integers(-9, 999), st.floats()).map(lambda value: f"({value})")
EXPRESSIONS = st.recursive(
    NUMBERS | st.sampled_from(sorted(CONSTANTS)),
    lambda inner: (
        st.builds("({}{}{})".format, inner, st.sampled_from(["+", "-", "*", "/", "//", "%", "**"]), inner)
        | st.builds("{}({})".format, st.sampled_from(sorted(FUNCTIONS)), st.lists(inner, max_size=3).map(", ".join))
    ),
    max_leaves=8,
)


@settings(max_examples=500)
@given(EXPRESSIONS | st.text("0123456789.,e+-*/^%()!×÷²√π x$=", max_size=30) | st.text(max_size=20))
def test_any_input_gives_a_finite_number_or_a_value_error(expression):
    try:
        value = safe_math_eval(expression)
    except ValueError as error:
        assert 0 < len(str(error)) < 200
    else:
        assert type(value) is int or (type(value) is float and math.isfinite(value))


@given(st.lists(st.tuples(st.sampled_from("+-*"), st.integers(0, 10**12)), min_size=1, max_size=9))
def test_whole_numbers_are_exact_with_or_without_thousands_commas(terms):
    products = [1]
    for sign, number in terms:
        products += [products.pop() * number] if sign == "*" else [number if sign == "+" else -number]
    for style in ("", ","):
        assert safe_math_eval("1" + "".join(f" {sign} {number:{style}}" for sign, number in terms)) == sum(products)
