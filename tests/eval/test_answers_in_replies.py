"""What `kindling eval --task qa` counts as the answer."""

import pytest

from kindling.eval.answers import contains_answer, holds_answer, squad_exact_match, squad_f1

PASSAGE = (
    "Nikola Tesla was born in the village of Smiljan. His father was a priest who wrote poems. "
    "His mother made tools at home. He later studied engineering in Graz."
)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("It was the Denver  Broncos.", "a denver broncos"),
        ("他住在花果山上。", "花果山"),
        ("It is −40 degrees.", "-40"),
        ("- 40", "40"),
        ("COVID-19", "19"),
        ("It is written in C++.", "c++"),
        ("They have vitamin a in them.", "Vitamin A"),
        ("To Kill A Mockingbird", "To Kill a Mockingbird"),
        ("A is the answer.", "A"),
        ("In Paris, France.", "Paris"),
        ("According to the text, it is Paris, France.", "Paris"),
        ("Tesla was born on 10 July 1856, in the village of Smiljan.", "1856"),
        ("red, green and blue", "red, green and blue"),
        ("Trick or treat!", "trick or treat"),
    ],
)
def test_a_sentence_that_gives_the_answer_holds_it(reply, answer):
    assert holds_answer(reply, answer)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("Denver beat the Broncos", "Denver Broncos"),
        ("In 1308, or 308.5", "308"),
        ("a concatenation", "cat"),
        ("no", "?"),
        ("40", "-40"),
        ("It is -$40", "40"),
        ("5", ".5"),
        ("C#", "C++"),
        ("C++", "C"),
        ("Vitamin C", "Vitamin A"),
        ("It is a B", "A"),
        ("कम", "काम"),
        ("कीमा", "काम"),
    ],
)
def test_a_text_contains_an_answer_only_as_whole_words_in_a_row(reply, answer):
    assert not contains_answer(reply, answer)
    assert not holds_answer(reply, answer)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (PASSAGE, "Smiljan"),
        ("Graz or Smiljan", "Smiljan"),
        ("Graz, Prague, Smiljan", "Smiljan"),
        ("- Graz\n- Smiljan\n- New York", "Smiljan"),
        ("1855 1856", "1856"),
        ("北京、上海、纽约", "纽约"),
    ],
)
def test_a_reply_cannot_score_by_saying_more(reply, answer):
    assert contains_answer(reply, answer)
    assert not holds_answer(reply, answer)


def test_what_a_reply_repeats_of_the_question_is_free():
    reply = "Of the games of 1999 or 2001, the later one was in 2001."
    assert holds_answer(reply, "2001", question="Which games were later, 1999 or 2001?")
    assert not holds_answer(reply, "2001")


@pytest.mark.parametrize(
    ("reply", "exact", "f1"),
    [("denver Broncos.", 1, 1), ("The Broncos won a game", 0, 2 / 5), ("Broncos Broncos", 0, 1 / 2), ("", 0, 0)],
)
def test_squads_measures_are_those_worked_out_on_paper(reply, exact, f1):
    assert (squad_exact_match(reply, "the Denver Broncos"), squad_f1(reply, "the Denver Broncos")) == (exact, f1)
