from itertools import combinations

import numpy as np
import pytest

import pkfilter as pk
from pkfilter.studies import expected
from pkfilter.studies.slots import Slots
from tests.studies.cases import errors_of, random_slope, slope_information

GRID = [0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 24]
DESIGN = pk.Design([1, 2, 4, 8], subjects=50)


@pytest.fixture(autouse=True)
def brief_final_check(monkeypatch):
    monkeypatch.setattr(expected, "_WORK", 5e7)


def d_value(times):
    return np.linalg.det(slope_information(times)) ** 0.25


def test_reaches_the_exhaustive_optimum():
    result = pk.optimize_design(random_slope(), DESIGN, candidates=GRID, seed=1, effort=0.2)
    assert d_value(result.times) > 0.95 * max(map(d_value, combinations(GRID, 4)))
    assert abs(result.efficiency - d_value(result.times) / d_value([1, 2, 4, 8])) < 4 * result.efficiency_mcse
    assert result.design.arms[0].times[None] == result.times
    marks = result.plot().axes[0].collections[1].get_offsets()
    np.testing.assert_allclose(marks, np.column_stack([result.times, result.times]))


def test_one_parameter_has_its_own_optimum():
    def error(times):
        return errors_of(slope_information(times))[3]

    grid = [0.25, 1, 2, 4, 4.1, 12]
    result = pk.optimize_design(
        random_slope(), DESIGN, candidates=grid, samples=3, parameters="add_sd", seed=1, effort=0.2
    )
    assert error(result.times) < 1.05 * min(map(error, combinations(grid, 3)))


def test_only_the_chosen_arm_and_endpoint_move():
    """A sample of a decay tells most about its rate at t = 1 / rate, and the two endpoints have different rates."""
    m = pk.Model()
    for name, rate in (("fast", 1.0), ("slow", 0.125)):
        state = m.state(f"{name}_amount", initial=10)
        m.sde(state, drift=-m.parameter(f"{name}_rate", rate, lower=0) * state)
        m.observe(name, pk.Normal(state, sd=0.1))
    design = pk.Design({"fast": [3], "slow": [1]}, subjects=2) + pk.Design(
        {"fast": [2, 5], "slow": [(0, 32)]}, subjects=30
    )
    result = pk.optimize_design(m, design, arm=1, endpoint="slow", seed=1, effort=0.5)
    assert result.times == (8,)
    assert [arm.times for arm in result.design.arms] == [{"fast": (3,), "slow": (1,)}, {"fast": (2, 5), "slow": (8,)}]


def test_too_few_samples_are_reported_and_not_ranked():
    result = pk.optimize_design(random_slope(), DESIGN, samples=1, seed=1, effort=0.1)
    assert "sigma" in result.information.unidentified
    assert np.isnan(result.efficiency)


@pytest.mark.parametrize(
    ("limits", "holds"),
    [
        ((GRID, 4, None, [3.5], 1.5), lambda t: len(t) == 4 and 3.5 in t and np.diff(t).min() >= 1.5),
        ((range(10), 4, None, [], 3), lambda t: list(t) == [0, 3, 6, 9]),
        (([1, 1, 2], 2, None, [], 0), lambda t: list(t) in ([1, 1], [1, 2])),
        ((None, None, [(0, 2), [6, 8]], [4], 0), lambda t: 0 <= t[0] <= 2 and t[1] == 4 and 6 <= t[2] <= 8),
    ],
)
def test_every_move_keeps_to_the_limits(limits, holds):
    slots, generator = Slots.of([1, 2], *limits), np.random.default_rng(0)
    choice = slots.start()
    for turn in range(40):
        moves = [choice, *slots.moves(choice, generator.choice(choice), True, turn)]
        assert all(holds(slots.times[list(move)]) for move in moves)
        choice = moves[generator.integers(len(moves))]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "nothing to choose"),
        ({"candidates": GRID, "samples": 11}, "nothing to choose"),
        ({"candidates": GRID, "spacing": 20}, "apart"),
        ({"candidates": range(1000)}, "limit"),
        ({"candidates": [1, np.nan]}, "finite"),
        ({"candidates": 5}, "takes a list"),
        ({"candidates": GRID, "windows": [(0, 1)]}, "Leave out"),
        ({"windows": []}, "at least one"),
        ({"candidates": GRID, "parameters": ["clearance"]}, "no parameter"),
        ({"candidates": GRID, "parameters": "sigma", "fixed": {"sigma": 0.1}}, "fixed"),
        ({"candidates": GRID, "arm": 1}, "arm="),
        ({"candidates": GRID, "endpoint": "y"}, "endpoint"),
        ({"candidates": GRID, "effort": 0}, "effort"),
    ],
)
def test_bad_limits_are_named(arguments, cause):
    with pytest.raises(pk.PkfilterError, match=cause):
        pk.optimize_design(random_slope(), DESIGN, **arguments)
