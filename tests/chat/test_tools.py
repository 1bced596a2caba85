import subprocess
import sys
from datetime import UTC, datetime
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kindling.base.errors import UserError
from kindling.chat.reply import ReplyParser, parse_tool_call
from kindling.chat.tools import BUILT_IN_TOOLS, Toolbox, load_tools_file
from kindling.text.messages import tool_call

OWN_TOOLS = '''
from os.path import join
from typing import Literal

def repeat(word: str, times: int = 2, case: Literal["upper", "lower"] = "lower") -> str:
    """Say a word several times.

    Args:
        word: What to say.
    """
    return getattr(word, case)() * times

def leave() -> None:
    """End the program."""
    raise SystemExit(3)

def _private():
    pass
'''


def run(name, **arguments):
    return Toolbox(BUILT_IN_TOOLS).run(tool_call(name, arguments))


@pytest.mark.parametrize(
    ("value", "source", "target", "result"),
    [(1, "mile", "km", "1.609344"), (100, "°C", "Fahrenheit", "212"), (32, "F", "C", "0"), ("2", "hours", "s", "7200")],
)
def test_units_convert(value, source, target, result):
    assert run("convert_units", value=value, from_unit=source, to_unit=target) == result


def test_results_hide_binary_rounding_and_keep_whole_numbers_whole():
    assert run("calculate_math", expression="0.1+0.2") == "0.3"
    assert run("calculate_math", expression="2**70") == str(2**70)


def test_the_time_is_the_real_one():
    before = datetime.now(UTC).replace(microsecond=0, tzinfo=None)
    told = datetime.strptime(run("get_current_time", timezone="UTC"), "%A %Y-%m-%d %H:%M:%S UTC")
    assert before <= told <= datetime.now(UTC).replace(tzinfo=None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ('{"name": "weather", "arguments": {}}', "there is no tool 'weather'; the tools are calculate_math"),
        ('{"name": "calculate_math", "arguments": {', "must be valid JSON"),
        ('["calculate_math"]', "must be valid JSON"),
        ('{"name": "calculate_math", "arguments": {"expression": "1/0"}}', "calculate_math failed: division by zero"),
        ('{"name": "calculate_math", "arguments": {}}', "expression is missing"),
        ('{"name": "calculate_math", "arguments": {"sum": "1"}}', "no argument 'sum'"),
        ('{"name": "calculate_math", "arguments": {"expression": [1]}}', "must be of type string"),
        ('{"name": "get_current_time", "arguments": {"timezone": "../x"}}', "unknown time zone"),
        ('{"name": "convert_units", "arguments": {"value": 1, "from_unit": "kg", "to_unit": "m"}}', "measures mass"),
    ],
)
def test_each_kind_of_bad_call_gets_its_own_error(call, message):
    result = Toolbox(BUILT_IN_TOOLS).run(parse_tool_call(call))
    assert result.startswith("Error: ")
    assert message in result


def test_a_users_functions_become_tools(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_TOOLS, encoding="utf-8-sig")
    toolbox = Toolbox(load_tools_file(tmp_path / "mine.py"))
    assert toolbox.names == ["repeat", "leave"]
    assert toolbox.schemas[0]["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "word": {"type": "string", "description": "What to say."},
            "times": {"type": "integer"},
            "case": {"type": "string", "enum": ["upper", "lower"]},
        },
        "required": ["word"],
    }
    assert toolbox.run(tool_call("repeat", {"word": "a", "times": "3", "case": "upper"})) == "AAA"
    assert toolbox.run(tool_call("repeat", {"word": "a", "times": 9999})).endswith("(cut off)")
    assert toolbox.run(tool_call("leave", {})).startswith("Error: leave failed")


@pytest.mark.parametrize(
    ("hint", "schema", "given", "received", "wrong", "expected"),
    [
        (str, {"type": "string"}, 1.5, "'1.5'", True, "of type string"),
        (int | None, {"type": "integer"}, "2.0", "2", 2.5, "of type integer"),
        (float, {"type": "number"}, "2", "2", True, "of type number"),
        (bool, {"type": "boolean"}, False, "False", 1, "of type boolean"),
        (dict, {"type": "object"}, {"a": "1"}, "{'a': '1'}", [], "of type object"),
        (list, {"type": "array"}, ["1"], "['1']", "1", "of type array"),
        (list[int], {"type": "array", "items": {"type": "integer"}}, ["1"], "[1]", ["a"], "of type integer"),
        (Literal[0.5, 1.5], {"type": "number", "enum": [0.5, 1.5]}, "0.5", "0.5", 1, "one of 0.5, 1.5"),
    ],
)
def test_each_type_is_shown_with_its_description_and_checked(hint, schema, given, received, wrong, expected):
    def show(value: hint):
        """Show a value.

        Args:
            value: Any one.
        """
        return repr(value)

    toolbox = Toolbox([show])
    shown = toolbox.schemas[0]["function"]["parameters"]["properties"]["value"]
    assert list(shown.items()) == [*schema.items(), ("description", "Any one.")]
    assert toolbox.run(tool_call("show", {"value": given})) == received
    assert toolbox.run(tool_call("show", {"value": wrong})).endswith(f"value must be {expected}")


def test_tools_need_no_pydantic():
    """Training imports them, and has to run on machines that have little besides torch and transformers."""
    code = "import sys; sys.modules['pydantic'] = None; import kindling.chat.tools"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(x: int): pass", "docstring"),
        ('def f(x):\n  "Doc."', "x needs a type"),
        ('def f(x: "Unknown"):\n  "Doc."', "Unknown"),
        ("x = 1", "defines no function"),
        ("def f(", "SyntaxError"),
    ],
)
def test_a_tools_file_that_cannot_be_used_is_refused(source, message, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        Toolbox(load_tools_file(tmp_path / "mine.py"))


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", "\n", " ", "a", "<", '{"name": "f"}']


@given(st.lists(st.sampled_from(PIECES), max_size=9).map("".join), st.booleans())
def test_nothing_streamed_is_ever_taken_back(text, thinking):
    parser = ReplyParser(thinking=thinking, tools=())
    replies = [parser.parse(text[:end], False) for end in range(len(text) + 1)]
    for earlier, later in zip(replies, [*replies[1:], parser.parse(text)], strict=True):
        assert later.content.startswith(earlier.content)
        assert later.reasoning.startswith(earlier.reasoning)
