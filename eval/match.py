"""Compare replies with the expected ones: exact match, macro F1 for labels, and F1 by field for JSON."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from decimal import Decimal
from statistics import fmean
from typing import Any, Literal, NamedTuple
from unicodedata import normalize

from ..chat.reply import ReplyParser
from ..dataset.records import Conversation, Problem
from ..model.inference.sampling import Sampling
from ..model.inference.scheduler import generate
from ..model.language_model import LanguageModel
from ..text.tokenizer import Tokenizer
from .statistics import Score, proportion

AnswerKind = Literal["labels", "json", "short", "text"]  # For free text, an exact match means nothing.

MAX_SHORT_WORDS = 6
MAX_SHORT_BYTES = 64  # This limits the languages that put no spaces between words.
NEARLY_ALL = 0.9
MAX_CONFUSIONS = 10
TOP_LEVEL = "(items)"  # The field of the values in an array that is the whole answer.
UNEXPECTED = "(unexpected)"  # It stands for all the fields that no expected answer has.


class Counts(NamedTuple):
    """How often a label or a field was expected, was predicted, and was predicted correctly."""

    expected: int
    predicted: int
    correct: int

    @property
    def precision(self) -> float:
        return self.correct / max(self.predicted, 1)

    @property
    def recall(self) -> float:
        return self.correct / max(self.expected, 1)

    @property
    def f1(self) -> float:
        return 2 * self.correct / max(self.expected + self.predicted, 1)

    def with_rates(self) -> dict[str, float]:
        return self._asdict() | {"precision": self.precision, "recall": self.recall, "f1": self.f1}


class MatchProblem(Problem):
    """A problem whose only answer is a whole reply, exactly as the data has it."""


def match_problem(conversation: Conversation) -> MatchProblem | None:
    """Return the problem of giving the conversation's last reply, or None if that is not a text to learn from."""
    messages = conversation.messages
    last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
    reply = messages[last]
    if not reply["content"].strip() or reply.get("tool_calls") or reply.get("weight") == 0:
        return None
    return MatchProblem(messages[:last], [reply["content"]], conversation.tools)


def answer_kind(expected: Sequence[str]) -> AnswerKind:
    """Return what these answers are. Short answers are labels if each one occurs at least twice on average."""
    answers = [answer.strip() for answer in expected]

    def nearly_all(condition: Callable[[str], bool]) -> bool:
        return sum(map(condition, answers)) >= NEARLY_ALL * len(answers)

    if nearly_all(_is_json):
        return "json"
    if not nearly_all(lambda answer: _is_short(answer) or _is_json(answer)):
        return "text"
    return "labels" if 2 * len(set(answers)) <= len(answers) else "short"


def is_match(expected: str, reply: str) -> bool:
    """Return whether the two are equal, apart from outer whitespace and Unicode form. JSON is compared by its value."""
    value = _parse_json(expected)
    if value is None:
        return normalize("NFC", expected.strip()) == normalize("NFC", reply.strip())
    return bool(value == _parse_json(reply))


def field_f1(expected: str, reply: str) -> float:
    """Return the F1 of one reply's fields. It is 0 unless both texts are JSON."""
    wanted = _field_values(expected)
    found = _field_values(reply)
    return Counts(wanted.total(), found.total(), (wanted & found).total()).f1


def measure_match(expected: Sequence[str], replies: Sequence[str], all_answers: Sequence[str] = ()) -> Score:
    """Score each reply against the expected answer at its index.

    If `expected` is a sample, give the whole data's answers as `all_answers`. They decide the kind of answer, and
    which labels are known.
    """
    pairs = [(answer.strip(), reply.strip()) for answer, reply in zip(expected, replies, strict=True)]
    matches = [is_match(answer, reply) for answer, reply in pairs]
    kind = answer_kind(all_answers or expected)
    extras = {}
    details: dict[str, Any] = {"kind": kind}
    if kind == "labels":
        labels = {answer.strip() for answer in (*expected, *all_answers)}
        # JSON that matches may be spelled differently.
        pairs = [(answer, answer if match else reply) for (answer, reply), match in zip(pairs, matches, strict=True)]
        extras["macro_f1"] = fmean(counts.f1 for counts in _count_labels(pairs, labels))
        extras["unknown_label"] = fmean(reply not in labels for _, reply in pairs)
        mistakes = Counter((answer, reply) for answer, reply in pairs if answer != reply)
        details["confusions"] = [
            {"expected": answer, "reply": reply, "count": count}
            for (answer, reply), count in mistakes.most_common(MAX_CONFUSIONS)
        ]
    elif kind == "json":
        fields = _count_fields(pairs)
        total = Counts(*map(sum, zip(Counts(0, 0, 0), *fields.values(), strict=True)))
        extras["valid_json"] = fmean(_is_json(reply) for _, reply in pairs)
        extras |= {"field_precision": total.precision, "field_recall": total.recall, "field_f1": total.f1}
        details["fields"] = {name: counts.with_rates() for name, counts in fields.items()}
    return replace(proportion("exact_match", matches, **extras), details=details)


def reply_limit(tokenizer: Tokenizer, expected: Sequence[str]) -> int:
    """Return a number of new tokens that fits the longest expected reply, with room for JSON to be indented."""
    answers = list(set(expected))
    lengths = map(len, tokenizer.encode_batch(answers))
    return max(length * (2 if _is_json(answer) else 1) for answer, length in zip(answers, lengths, strict=True)) + 4


def greedy_replies(
    model: LanguageModel, prompts: Sequence[Sequence[int]], max_new_tokens: int, labels: bool = True
) -> list[str]:
    """Return the text of the greedy reply to each prompt. With `labels`, a classifier gives one of its labels."""
    completions = generate(model, prompts, Sampling(temperature=0, max_new_tokens=max_new_tokens), labels)
    return [ReplyParser.after(model.tokenizer, each.prompt).parse(each.text).content for each in completions]


def _count_labels(pairs: Sequence[tuple[str, str]], labels: Collection[str]) -> list[Counts]:
    """Return the counts of each label that was expected or predicted."""
    expected = Counter(answer for answer, _ in pairs)
    predicted = Counter(reply for _, reply in pairs if reply in labels)
    correct = Counter(answer for answer, reply in pairs if answer == reply)
    return [Counts(expected[label], predicted[label], correct[label]) for label in expected | predicted]


def _count_fields(pairs: Sequence[tuple[str, str]]) -> dict[str, Counts]:
    """Return the counts of each field, with the most often expected first."""
    expected: Counter[str] = Counter()
    predicted: Counter[str] = Counter()
    correct: Counter[str] = Counter()
    for answer, reply in pairs:
        wanted = _field_values(answer)
        found = _field_values(reply)
        for counter, values in ((expected, wanted), (predicted, found), (correct, wanted & found)):
            counter.update(name for name, _ in values.elements())
    fields = {name: Counts(count, predicted[name], correct[name]) for name, count in expected.most_common()}
    if unexpected := sum(count for name, count in predicted.items() if name not in expected):
        fields[UNEXPECTED] = Counts(0, unexpected, 0)
    return fields


def _field_values(text: str) -> Counter[tuple[str, object]]:
    """Return each value in a JSON text with the dotted name of its field.

    Each item of an array counts as a value of the array's field. Null and the empty string stand for no value.
    """
    values: Counter[tuple[str, object]] = Counter()
    pending: list[tuple[tuple[str, ...], Any]] = [((), _parse_json(text))]
    for path, value in pending:
        if isinstance(value, dict):
            pending += [((*path, key), inner) for key, inner in value.items()]
        elif isinstance(value, list):
            pending += [(path, item) for item in value]
        elif value not in (None, ""):
            values[".".join(path) or TOP_LEVEL, value] += 1
    return values


def _parse_json(text: str) -> dict[str, Any] | list[Any] | None:
    """Return the object or the array that the text is, or None. A lone number or string is compared as text."""
    text = text.strip()
    if not text.startswith(("{", "[")):
        return None
    try:
        # `int` refuses NaN and Infinity, which Python's parser accepts and JSON does not have.
        value: dict[str, Any] | list[Any] = json.loads(text, parse_int=_number, parse_float=_number, parse_constant=int)
    except (ValueError, ArithmeticError, RecursionError):
        return None
    return value


def _number(text: str) -> tuple[Decimal]:
    """Return a number's exact value. It is wrapped, because Python takes a bare 1 to equal true."""
    return (Decimal(text),)


def _is_json(text: str) -> bool:
    return _parse_json(text) is not None


def _is_short(text: str) -> bool:
    return len(text.split()) <= MAX_SHORT_WORDS and len(text.encode()) <= MAX_SHORT_BYTES
