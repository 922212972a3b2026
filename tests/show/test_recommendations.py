"""What to use, from made-up timings."""

import dataclasses

import numpy as np
import pytest

from opstudy.results import Results
from opstudy.show import cards

ONE = [1.0] * 5
JITTER = np.array([0.99, 1.0, 1.01, 1.0, 1.0])


def around(seconds):
    return list(seconds * JITTER)


def card_of(results):
    (card,) = cards.cards(results.studies["study"])
    return card


def test_a_failed_edge_case_stops_a_recommendation(made_up):
    checks = [{"variant": "reckless", "edge_case": "NaN", "status": "wrong"}]
    card = card_of(made_up({1: {"base": ONE, "right": around(0.5), "reckless": around(0.1)}}, checks=checks))
    assert card.headline == "Use right: 2.00× as fast as base"
    assert card.warning == "reckless is wrong for “NaN”."


def test_a_failure_in_an_experiment_that_only_explains_stops_a_recommendation(made_up):
    record = made_up({1: {"base": ONE, "mine": around(0.1)}}).studies["study"]
    (aside,) = made_up({2: {"base": ONE, "mine": "wrong"}}).experiments
    experiments = [*record.experiments, dataclasses.replace(aside, name="aside")]
    (card,) = cards.cards(dataclasses.replace(record, experiments=experiments, facts={"explanatory": ["aside"]}))
    assert card.headline == "Keep base: no other variant passed every check"


def test_cold_times_get_a_card_of_their_own(made_up):
    record = made_up({1: {"base": ONE, "mine": around(0.1)}}).studies["study"]
    (cold,) = made_up({1: {"base": ONE, "mine": around(0.5)}}, cache="cold").experiments
    record.experiments.append(cold)
    assert [(card.operation, card.headline.split()[2]) for card in cards.cards(record)] == [
        ("study, operation", "10.0×"),
        ("study, operation, cold cache", "2.00×"),
    ]


@pytest.mark.parametrize(
    ("base", "headline"),
    [("error", "No advice: the outputs could not be checked"), (ONE, "Keep base: no other variant could be checked")],
)
def test_a_variant_that_nothing_checked_is_not_recommended(made_up, edited, base, headline):
    results = made_up({1: {"base": base, "junk": around(0.1)}})
    for change in ({"checked_against": ""}, {"status": "not checked"}):
        assert card_of(edited(results, junk=change)).headline == headline


def test_a_variant_that_is_wrong_anywhere_is_not_recommended(made_up):
    card = card_of(made_up({1: {"base": ONE, "mine": around(0.1)}, 2: {"base": ONE, "mine": "wrong"}}))
    assert card.decision.choice == "base"


def test_a_case_without_a_rival_is_no_win(made_up):
    card = card_of(made_up({1: {"base": ONE, "mine": around(2)}, 2: {"base": ONE, "mine": "unsupported"}}))
    assert card.subtitle == "base is the fastest right answer in 1 of 2 cases."
    assert [str(row[-1]) for row in card.all_cases.rows] == ["base", "no other variant passed"]


def test_close_rivals_are_named_as_contenders(made_up):
    card = card_of(made_up({1: {"base": ONE, "a": around(0.5), "b": around(0.51)}}))
    assert card.headline == "No clear winner, but a is 2.00× and b 1.96× as fast as base"
    assert card.subtitle == "At n 1, a is too close to b to call."


def test_a_tie_and_a_split_have_no_winner(made_up):
    assert card_of(made_up({1: {"base": ONE, "a": around(1.01)}})).headline == "No clear winner between base and a"
    split = made_up({1: {"base": ONE, "a": around(0.5)}, 2: {"base": ONE, "a": around(2)}})
    assert card_of(split).headline == "No clear winner: it depends on the case"


def test_the_headline_gives_the_middle_case_and_not_the_best(made_up):
    card = card_of(made_up({n: {"base": ONE, "mine": around(1 / n)} for n in (2, 3, 50, 100)}))
    assert card.answer == "Use mine: 3.00× as fast as base (at n 3; 95% interval 2.97–3.03)."


def test_an_unclear_middle_case_gives_way_to_the_one_below_it(made_up):
    noisy = [0.01, 0.1, 0.2, 0.4, 4.0]
    card = card_of(made_up({n: {"base": ONE, "mine": t} for n, t in enumerate([around(0.5), noisy, around(0.1)])}))
    assert card.headline == "Use mine: 2.00× as fast as base"


def test_advice_that_depends_on_size_says_where_it_stops_holding(made_up):
    times = {1: 2, 2: 1.25, 3: 0.1, 4: 0.05}
    results = made_up({n: {"base": ONE, "mine": around(seconds)} for n, seconds in times.items()})
    results.tables["outcomes"]["bytes"] = np.repeat(list(times), 2 * len(ONE))
    card = card_of(Results(results.tables))
    assert card.headline == "Use mine on large inputs: 10.0× as fast as base"
    assert card.exceptions == "At n 2 and smaller, base is up to 2.00× as fast."


def test_a_change_of_winner_and_the_best_stock_way_are_shown(made_up):
    timings = {n: {"base": ONE, "stock": around(0.5), "ours": around(ours)} for n, ours in [(1, 1.0), (2, 0.05)]}
    card = card_of(made_up(timings, pastes={"ours": "from opstudy.kernels import cummax"}))
    assert (card.decision.choice, card.decision.best_without_opstudy) == ("ours", "stock")
    assert card.exceptions == "At n 1, stock is 2.00× as fast."
    assert card.decision.gain.mean.speedup == pytest.approx(5**0.5, rel=1e-3)
    assert [[cell.text.split(" (")[0] for cell in row] for row in card.all_cases.rows] == [
        ["n 1", "0.500×", "stock"],
        ["n 2", "10.0×", "ours"],
    ]
    assert card.code("ours").endswith("pip install ./lib/opstudy/kernels\nfrom opstudy.kernels import cummax")


def test_our_kernel_is_recommended_only_if_it_clearly_beats_the_stock_way(made_up):
    timings = {1: {"base": ONE, "stock": around(0.5), "ours": around(0.49)}}
    card = card_of(made_up(timings, pastes={"ours": "from opstudy.kernels import cummax"}))
    assert (card.decision.choice, card.decision.best_without_opstudy) == ("stock", "")


@pytest.mark.parametrize(
    ("advised", "headline"),
    [
        (["a", "b", "ours"], "Convert first: 4.00× as fast as base"),
        (["base", "a", "b", "ours"], "No clear winner, but a is 4.00× and b 3.92× as fast as base"),
    ],
)
def test_advice_is_measured_against_a_variant_that_does_not_follow_it(made_up, edited, advised, headline):
    timings = {1: {"base": ONE, "a": around(0.25), "b": around(0.255), "ours": around(0.1)}}
    results = made_up(timings, pastes={"ours": "import opstudy.kernels"})
    card = card_of(edited(results, **{name: {"advice": "Convert first"} for name in advised}))
    assert (card.headline, card.subtitle) == (headline, "At n 1, ours is 2.50× as fast.")
    assert "ours" in [bar.name for bar in card.bars]  # the chart has whatever the sentences name


def test_advice_gets_credit_only_for_its_own_effect(made_up, edited):
    seconds = {"stock, float32": 1, "stock, half": 0.3, "stock compile, half": 0.4, "plug-in compile, half": 0.2}
    results = made_up({1: {name: around(time) for name, time in seconds.items()}})
    card = card_of(edited(results, **{"plug-in compile, half": {"advice": "Use the plug-in"}}))
    assert card.headline == "Use the plug-in: 2.00× as fast as “stock compile, half”"


def test_a_card_says_when_its_choice_has_a_tolerance(made_up, edited):
    results = edited(made_up({1: {"base": ONE, "int8": around(0.5)}}), int8={"tolerance": 0.05, "max_error": 0.0123})
    assert card_of(results).caveats == ["int8 may be off by 5% of the output’s scale. Here its largest error is 0.012."]


@pytest.mark.parametrize("paste", ["", "import opstudy.kernels"])
def test_a_winning_baseline_is_measured_against_the_runner_up(made_up, paste):
    results = made_up({1: {"base": ONE, "far": around(9), "near": around(2)}}, pastes={"far": paste, "near": paste})
    assert card_of(results).headline == "Keep base: 2.00× as fast as near"


def test_a_variant_that_cannot_run_every_case_gives_way_to_one_that_can(made_up):
    card = card_of(made_up({1: {"base": ONE, "mine": around(0.5)}, 2: {"base": ONE, "mine": "skipped"}}))
    assert (card.decision.choice, card.exceptions) == ("base", "At n 1, mine is 2.00× as fast.")


def test_a_busy_run_gives_no_ratio_and_says_why(made_up):
    results = made_up({1: {"base": ONE, "mine": around(0.5)}}, busy_workers=range(5))
    card = card_of(results)
    assert "×" not in card.answer + card.subtitle + card.caption
    assert card.headline == "No advice on speed: the run was disturbed"
    assert "There is no verdict in 1 of 1 case: other processes used 1.0 cores" in repr(results)


def test_a_smoke_run_gives_no_advice_on_speed(made_up):
    assert card_of(made_up({1: {"base": [1.0], "mine": [0.1]}})).headline == "No advice on speed: this was a smoke run"


@pytest.mark.parametrize(
    ("timings", "headline"),
    [
        ({1: {"base": ONE}, 2: {"base": "wrong"}}, "Use none of these"),
        ({1: {"(control)": ONE, "base": "skipped"}}, "Not measured"),
    ],
)
def test_a_run_without_a_right_answer_says_so(made_up, timings, headline):
    card = card_of(made_up(timings))
    assert card.headline.startswith(headline)
    assert not card.decision.choice
