import numpy as np
import pytest

from kindling.eval.significance import compare
from kindling.eval.trivial import COMMONEST, NEAREST, Row, by_answers


def improved(draw, size, measure="exact_match", runs=2000, looks=1):
    """The share of seeded trials that are called an improvement."""
    rng = np.random.default_rng(0)
    outcomes = [compare(measure, *draw(rng, size), np.ones(size), looks=looks).outcome for _ in range(runs)]
    return outcomes.count("improved") / runs


def independent(before, after):
    return lambda rng, size: (rng.random(size) < before, rng.random(size) < after)


@pytest.mark.parametrize("size", [2, 4, 6, 10, 25, 400])
@pytest.mark.parametrize("share", [0.1, 0.5])
def test_chance_is_seldom_called_an_improvement(size, share):
    assert improved(independent(share, share), size) < 0.035


@pytest.mark.parametrize("size", [4, 8, 100])
def test_nor_is_a_loss_that_only_wanders(size):
    assert improved(lambda rng, size: 3 + rng.normal(size=(2, size)), size, "val_loss") < 0.035


def test_ten_points_on_400_rows_are_found_even_if_the_two_results_are_unrelated():
    assert improved(independent(0.45, 0.55), 400) >= 0.8


def test_the_best_of_several_tries_needs_the_wider_interval():
    def best_of_ten(rng, size):
        tries = rng.random((11, size)) < 0.5
        return tries[0], tries[1:][tries[1:].sum(axis=1).argmax()]

    assert improved(best_of_ten, 100, looks=10) < 0.035 < improved(best_of_ten, 100)


def test_pairing_finds_what_two_overlapping_intervals_would_not():
    before = np.arange(400) < 200
    result = compare("exact_match", before, np.arange(400) < 212, np.ones(400))
    assert (result.outcome, result.difference) == ("improved", 0.03)
    assert compare("exact_match", np.arange(400) < 212, before, np.ones(400)).outcome == "worse"


def test_the_number_of_records_that_is_asked_for_is_enough():
    few = compare("exact_match", [0, 1] * 10, [1, 0] * 10, np.ones(20))
    assert (few.outcome, few.records_needed > 400) == ("no_difference", True)
    assert improved(independent(0.45, 0.55), few.records_needed, runs=300) >= 0.8
    assert compare("exact_match", [0, 1] * 1000, [1, 0] * 1000, np.ones(2000)).records_needed is None


def test_a_sure_but_negligible_change_of_the_loss_is_no_improvement():
    before = np.linspace(2, 4, 50)
    assert [compare("val_loss", before, before - by, np.ones(50)).outcome for by in (1e-4, 0.1)] == [
        "no_difference",
        "improved",
    ]


def test_the_nearest_row_is_the_one_that_shares_the_rare_words():
    train = [Row("where is my card", "lost"), Row("where is my refund", "money"), Row("where is my parcel", "lost")]
    test = [Row("Refund, where is it?", "money"), Row("my card", "lost")]
    assert by_answers(train, test, str.__eq__) == {COMMONEST: [0, 1], NEAREST: [1, 1]}
