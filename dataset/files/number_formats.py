"""Write a spreadsheet's number as its cell shows it, by the format codes of ECMA-376, part 1, section 18.8.31."""

import operator
import re
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

# The formats that a workbook names by number alone. A date that would follow the viewer's country is written as ISO's.
BUILT_IN = {
    **dict(enumerate(["0", "0.00", "#,##0", "#,##0.00"], start=1)),
    **dict(enumerate(["0%", "0.00%", "0.00E+00", "# ?/?", "# ??/??", "yyyy-mm-dd", "d-mmm-yy", "d-mmm"], start=9)),
    **dict(enumerate(["mmm-yy", "h:mm AM/PM", "h:mm:ss AM/PM", "h:mm", "h:mm:ss", "yyyy-mm-dd hh:mm:ss"], start=17)),
    **dict.fromkeys([*range(27, 37), *range(50, 59)], "yyyy-mm-dd"),
    **dict.fromkeys([32, 33], "h:mm:ss"),
    **dict.fromkeys([37, 38], "#,##0;(#,##0)"),
    **dict.fromkeys([39, 40], "#,##0.00;(#,##0.00)"),
    **dict(enumerate(["mm:ss", "[h]:mm:ss", "mm:ss.0", "##0.0E+0"], start=45)),
}
TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*]|general|am/pm|e[+-]0+|y+|m+|d+|h+|s+(?:\.0+)?|[#?0]+/[#?\d]+|.', re.I)
DATE_TOKEN = re.compile(r"[ymdhs]+(\.0+)?|\[[hms]+]", re.I)
CONDITION = re.compile(r"\[([<>=]+)(-?[\d.]+)]")
COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "=": "eq", "<>": "ne"}
DIGITS = ("0", "#", "?")


def format_number(value: float, code: str, from_1904: bool = False) -> str:
    """Return a number in a format. A date is a number of days, since the start of 1900 or of 1904."""
    sections = _sections(code or "General")
    if CONDITION.search(code):
        tokens = next((section for section in sections if _applies(section, value)), ["General"])
    else:  # The sections are for positive numbers, negative ones and zero, and the second writes its own sign.
        index = 1 if value < 0 else 2 * (value == 0)
        tokens, value = (sections[index], abs(value)) if index < len(sections) else (sections[0], value)
    if any(map(DATE_TOKEN.fullmatch, tokens)):
        return _date(value, tokens, from_1904) if 0 <= value < 2_957_000 else f"{value:.15g}"
    text = "".join(_number(abs(value), tokens)).strip()
    return f"-{text}" if value < 0 and re.search("[1-9]", text) else text


@lru_cache(maxsize=256)
def _sections(code: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in TOKEN.findall(code):
        sections.append([]) if token == ";" else sections[-1].append(token)
    return [section for section in sections if "@" not in section] or [["General"]]


def _applies(section: list[str], value: float) -> bool:
    condition = CONDITION.search("".join(section))
    return not condition or bool(getattr(operator, COMPARISONS[condition[1]])(value, float(condition[2])))


def _literal(token: str) -> str:
    """Return the text that a token shows. Padding and colors show none, and [$€-407] is a currency's sign."""
    if token[0] == "[":
        return token[2:-1].partition("-")[0] if token[1:2] == "$" else ""
    return "" if token[0] in "_*" else token.strip('"') if token[0] == '"' else token.removeprefix("\\")


def _number(value: float, tokens: list[str]) -> list[str]:
    """Return the text of each token, for a number that is not negative."""
    texts = [f"{value:.15g}" if token.lower() == "general" else _literal(token) for token in tokens]
    number = Decimal(f"{value:.15g}") * 100 ** tokens.count("%")
    point = tokens.index(".") if "." in tokens else len(tokens)
    whole = [index for index in range(point) if tokens[index] in DIGITS]
    decimals = [index for index in range(point, len(tokens)) if tokens[index] in DIGITS]
    grouping = ""
    for index, token in enumerate(tokens):
        if token == "," and whole and index > whole[0]:  # It groups the digits, or after them counts in thousands.
            texts[index] = ""
            grouping, number = (",", number) if index < whole[-1] else (grouping, number / 1000)
        elif token.lower().startswith(("e+", "e-")):
            exponent = Decimal(f"{value:.{len(decimals)}e}").adjusted() if value else 0
            exponent -= exponent % max(1, len(whole))
            number = number.scaleb(-exponent)
            texts[index] = f"{token[0]}{exponent:+0{len(token) - 1}}"
        elif token[0] in DIGITS and "/" in token:
            below = token.partition("/")[2]
            exact = Fraction(number).limit_denominator(10 ** len(below) - 1)
            denominator = int(below) if below.strip("#?0") else exact.denominator
            units, rest = (
                divmod(round(number * denominator), denominator) if whole else (0, round(number * denominator))
            )
            number, texts[index] = Decimal(units), f"{rest}/{denominator}" if rest else "" if units else "0"
    rounded = number.quantize(Decimal(10) ** -len(decimals), ROUND_HALF_UP, Context(prec=400))
    digits, _, fraction = f"{rounded:f}".partition(".")
    digits = f"{int(digits):{grouping}}".lstrip("0").zfill(sum(tokens[index] == "0" for index in whole))
    for index in reversed(whole):  # The first placeholder takes all the digits that are left.
        texts[index], digits = (digits, "") if index == whole[0] else (digits[-1:], digits[:-1])
    if decimals and not whole:
        texts[point] = f"{digits}."
    for place, index in enumerate(decimals):
        texts[index] = fraction[place] if tokens[index] == "0" or fraction[place:].strip("0") else ""
    return texts


def _date(days: float, tokens: list[str], from_1904: bool) -> str:
    codes = [token.lower() for token in tokens if DATE_TOKEN.fullmatch(token)]
    places = max(len(code.partition(".")[2]) for code in codes)
    seconds = round(days * 86400, places)
    # Excel counts a February 29 that 1900 did not have.
    start = datetime(1904, 1, 1) if from_1904 else datetime(1899, 12, 30 + (days < 60))
    time = start + timedelta(seconds=seconds)
    hour = (time.hour - 1) % 12 + 1 if "am/pm" in map(str.lower, tokens) else time.hour
    names = {"y": "%y", "yy": "%y", "yyy": "%Y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}
    numbers = {"m": time.month, "d": time.day, "h": hour, "s": time.second}
    texts = []
    for index, code in enumerate(codes):
        letters = code.strip("[]").partition(".")[0]
        if code in names or len(letters) > 2:
            texts.append(time.strftime(names.get(code, "%b")))
            continue
        number = numbers[letters[0]]
        if code[0] == "[":  # The time that has elapsed.
            number = int(seconds // {"h": 3600, "m": 60, "s": 1}[letters[0]])
        elif code[0] == "m" and ("h" in "".join(codes[:index][-1:]) or "s" in "".join(codes[index + 1 :][:1])):
            number = time.minute
        texts.append(f"{number:0{len(letters)}}" + (f".{time:%f}"[: places + 1] if "." in code else ""))
    half = "AM" if time.hour < 12 else "PM"
    return "".join(
        texts.pop(0) if DATE_TOKEN.fullmatch(token) else half if token.lower() == "am/pm" else _literal(token)
        for token in tokens
    ).strip()
