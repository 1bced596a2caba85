"""Rewrite arithmetic as people and models write it, such as 1,234 × 2^10, in Python's syntax."""

import re
from collections.abc import Container

MAX_BRACKET_DEPTH = 50

SYMBOLS = {"×": "*", "·": "*", "⋅": "*", "∗": "*", "÷": "/", "∕": "/", "−": "-", "–": "-", "π": " pi ", "^": "**"}
FULL_WIDTH = {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")

NUMBER = r"(?>[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"  # Atomic, or a long number takes quadratic time.
# A comma separates thousands, as in 1,234. In max(1,234) it separates arguments, unless a 0 follows it, as in 1,000.
THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9])(?:\.[0-9]+)?")
UNAMBIGUOUS_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(?:,0[0-9]{2})+(?![0-9])(?:\.[0-9]+)?")
TOKEN = re.compile(rf"(?P<number>{NUMBER})|(?:math\.)?(?P<name>[A-Za-z_][A-Za-z_0-9]*)|\*\*|//|[-+*/%(),]")


def to_python(text: str, names: Container[str], multi_argument: Container[str]) -> str:
    """Return the expression in Python's syntax. Raise ValueError for all but numbers, operators and the given names.

    `multi_argument` names the functions in which a comma separates arguments.
    """
    text = _normalize_symbols(text)
    tokens: list[str] = []
    open_brackets: list[str] = []  # For each, the token before it, which may be a function's name.
    position = 0
    after_value = False
    while position < len(text):
        if text[position].isspace():
            position += 1
            continue
        in_argument_list = bool(open_brackets) and open_brackets[-1] in multi_argument
        thousands = (UNAMBIGUOUS_THOUSANDS if in_argument_list else THOUSANDS).match(text, position)
        match = thousands or TOKEN.match(text, position)
        if match is None:
            raise ValueError(f"{text[position]!a} is not allowed; use numbers, + - * / ** and math functions")
        position = match.end()
        kind = "number" if thousands else match.lastgroup
        token = match[0]
        if kind == "number":
            token = re.sub(r"^0+(?=[0-9])", "", token.replace(",", ""))  # Python rejects 007.
        elif kind == "name" and (token := match["name"].lower()) not in names:
            raise ValueError(f"unknown name {token[:30]!r}; use numbers, + - * / ** and math functions")
        if after_value and (kind == "name" or token == "("):
            tokens.append("*")  # As in 2(3 + 4) and 2 pi.
        if token == "(":
            open_brackets.append(tokens[-1] if tokens else "")
        elif token == ")" and open_brackets:
            open_brackets.pop()
        if len(open_brackets) > MAX_BRACKET_DEPTH:
            raise ValueError(f"brackets are nested deeper than the limit of {MAX_BRACKET_DEPTH}")
        tokens.append(token)
        after_value = kind == "number" or token == ")"
    return " ".join(tokens)


def _normalize_symbols(text: str) -> str:
    """Rewrite Unicode operators, superscripts, currency signs, x for times, roots, factorials and percentages."""
    text = text.translate(str.maketrans(FULL_WIDTH)).translate(str.maketrans(SYMBOLS))
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda power: f"**({power[0].translate(SUPERSCRIPTS)})", text)
    text = re.sub(r"[$€£¥](?=[0-9.])", "", text.strip().removesuffix("?").rstrip().removesuffix("="))
    text = re.sub(r"(?<=[0-9)])(?<!\b0)[xX](?=[0-9(])|(?<=[0-9)] )[xX](?= )", "*", text)  # But 0x10 is not 0 * 10.
    text = re.sub(rf"√ *({NUMBER})(?![0-9,.])", r"sqrt(\1)", text).replace("√", " sqrt")
    number_start = r"(?<![0-9A-Za-z.,])"  # Do not match the tail of a longer number.
    text = re.sub(rf"{number_start}([0-9]+)!(?![!=])", r"factorial(\1)", text)
    # A % with no operand after it is a percentage; otherwise it is the remainder.
    percentage = rf"{number_start}([0-9]+(?:\.[0-9]+)?) ?%(?: *(of)\b|(?= *(?:$|[*/),])| [-+] ))"
    return re.sub(percentage, lambda match: f"({match[1]}/100){'*' if match[2] else ''}", text)
