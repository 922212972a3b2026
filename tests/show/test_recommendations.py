"""What to use, from made-up timings."""

import numpy as np

from opstudy.show import recommend

ONE = [1.0] * 5
JITTER = np.array([0.99, 1.0, 1.01, 1.0, 1.0])


def around(seconds):
    return list(seconds * JITTER)


def answer(results):
    (recommendation,) = recommend.recommendations(results.studies["study"])
    return recommendation


def test_a_failed_edge_case_stops_a_recommendation(made_up):
    checks = [{"variant": "reckless", "edge_case": "NaN", "status": "wrong"}]
    found = answer(made_up({1: {"base": ONE, "sound": around(0.5), "reckless": around(0.1)}}, checks=checks))
    assert (found.choice.variant, found.speeds[0].figure) == ("sound", "2.00×")
    assert "1 of 1" in found.certainty


def test_a_variant_that_is_wrong_anywhere_is_not_recommended(made_up):
    found = answer(made_up({1: {"base": ONE, "mine": around(0.1)}, 2: {"base": ONE, "mine": "wrong"}}))
    assert found.choice.variant == "base"


def test_a_case_without_a_rival_is_no_win(made_up):
    found = answer(made_up({1: {"base": ONE, "mine": around(2)}, 2: {"base": ONE, "mine": "unsupported"}}))
    assert found.certainty == "The fastest sound variant in 1 of 2 cases. In 1, no sound rival ran."


def test_close_rivals_are_named_as_contenders(made_up):
    found = answer(made_up({1: {"base": ONE, "a": around(0.5), "b": around(0.51)}}))
    assert found.certainty == "The fastest sound variant in 0 of 1 case. In 1, not clearly ahead of b."


def test_a_change_of_winner_and_the_best_stock_way_are_shown(made_up):
    timings = {n: {"base": ONE, "stock": around(0.5), "ours": around(ours)} for n, ours in [(1, 1.0), (2, 0.05)]}
    found = answer(made_up(timings, pastes={"ours": "from opstudy.kernels import cummax"}))
    assert (found.choice.variant, found.stock.variant) == ("ours", "stock")
    assert found.exceptions == ["stock is faster at n 1 (2.00×)."]
    assert [speed.figure for speed in found.speeds] == ["4.47×", "2.24×"]


def test_our_kernel_is_recommended_only_if_it_clearly_beats_the_stock_way(made_up):
    timings = {1: {"base": ONE, "stock": around(0.5), "ours": around(0.49)}}
    found = answer(made_up(timings, pastes={"ours": "from opstudy.kernels import cummax"}))
    assert (found.choice.variant, found.stock) == ("stock", None)


def test_a_winning_baseline_is_measured_against_the_runner_up_and_the_slowest(made_up):
    speeds = answer(made_up({1: {"base": ONE, "far": around(9), "near": around(2), "mid": around(4)}})).speeds
    assert [(speed.figure, speed.text.split()[-1]) for speed in speeds] == [("2.00×", "near."), ("9.00×", "far.")]


def test_a_variant_that_cannot_run_every_case_gives_way_to_one_that_can(made_up):
    found = answer(made_up({1: {"base": ONE, "mine": around(0.5)}, 2: {"base": ONE, "mine": "skipped"}}))
    assert (found.choice.variant, found.exceptions) == ("base", ["mine is faster at n 1 (2.00×)."])


def test_no_figure_from_a_busy_run_goes_without_a_warning(made_up):
    found = answer(made_up({1: {"base": ONE, "mine": around(0.5)}}, busy_workers=range(5)))
    assert "Do not rely on this" in found.speeds[0].text
    assert "No verdict in 1" in found.certainty
