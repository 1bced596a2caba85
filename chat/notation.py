"""Arithmetic as people and models write it, rewritten in Python's syntax. Only numbers, known names and signs pass."""

import re
from collections.abc import Container

DEEPEST_BRACKETS = 50

SIGNS = {"×": "*", "·": "*", "⋅": "*", "∗": "*", "÷": "/", "∕": "/", "−": "-", "–": "-", "π": " pi ", "^": "**"}
FULL_WIDTH = {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")

NUMBER = r"(?>[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"  # Atomic, or a long number takes quadratic time.
# Inside a function of several arguments a comma separates them, unless what follows could not be a number of its own.
GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9])(?:\.[0-9]+)?")
SURELY_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:,0[0-9]{2})+(?![0-9])(?:\.[0-9]+)?")
TOKEN = re.compile(rf"(?P<number>{NUMBER})|(?:math\.)?(?P<name>[A-Za-z_][A-Za-z_0-9]*)|\*\*|//|[-+*/%(),]")


def to_python(text: str, names: Container[str], take_several: Container[str]) -> str:
    """`take_several` are the functions whose commas separate arguments."""
    text = _plain_signs(text)
    tokens: list[str] = []
    calls: list[str] = []  # What stands before each open bracket.
    at, after_value = 0, False
    while at < len(text):
        if text[at].isspace():
            at += 1
            continue
        grouped = (SURELY_GROUPED if calls and calls[-1] in take_several else GROUPED).match(text, at)
        match = grouped or TOKEN.match(text, at)
        if match is None:
            raise ValueError(f"{text[at]!a} is not allowed; use numbers, + - * / ** and math functions")
        at, kind = match.end(), "number" if grouped else match.lastgroup
        token = _number(match[0]) if kind == "number" else match["name"].lower() if kind == "name" else match[0]
        if kind == "name" and token not in names:
            raise ValueError(f"unknown name {token[:30]!r}; use numbers, + - * / ** and math functions")
        if after_value and (kind == "name" or token == "("):
            tokens.append("*")  # As in 2(3 + 4) and 2 pi.
        if token == "(":
            calls.append(tokens[-1] if tokens else "")
        elif token == ")" and calls:
            calls.pop()
        if len(calls) > DEEPEST_BRACKETS:
            raise ValueError(f"brackets are nested deeper than the limit of {DEEPEST_BRACKETS}")
        tokens.append(token)
        after_value = kind == "number" or token == ")"
    return " ".join(tokens)


def _plain_signs(text: str) -> str:
    text = text.translate(str.maketrans(FULL_WIDTH)).translate(str.maketrans(SIGNS))
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda power: f"**({power[0].translate(SUPERSCRIPTS)})", text)
    text = re.sub(r"[$€£¥](?=[0-9.])", "", text.strip().removesuffix("?").rstrip().removesuffix("="))
    text = re.sub(r"(?<=[0-9)])(?<!\b0)[xX](?=[0-9(])|(?<=[0-9)] )[xX](?= )", "*", text)  # But 0x10 is not 0 * 10.
    text = re.sub(rf"√ *({NUMBER})(?![0-9,.])", r"sqrt(\1)", text).replace("√", " sqrt")
    alone = r"(?<![0-9A-Za-z.,])"  # The number must be whole, not the tail of a longer one.
    text = re.sub(rf"{alone}([0-9]+)!(?![!=])", r"factorial(\1)", text)
    # A % with no operand after it is a percentage; otherwise it is the remainder.
    percentage = rf"{alone}([0-9]+(?:\.[0-9]+)?) ?%(?: *(of)\b|(?= *(?:$|[*/),])| [-+] ))"
    return re.sub(percentage, lambda match: f"({match[1]}/100){'*' if match[2] else ''}", text)


def _number(text: str) -> str:
    return re.sub(r"^0+(?=[0-9])", "", text.replace(",", ""))  # Python rejects 007.
