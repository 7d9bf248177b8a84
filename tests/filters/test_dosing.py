"""Dosing against superposed closed forms, and against tables that must mean the same."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pkfilter as pk
from tests.cases import events

K = 0.11
seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def model(saturable=False, **dosing):
    m = pk.Model()
    x = m.state("x")
    m.dosing(x, **{name: m.covariate(value) if isinstance(value, str) else value for name, value in dosing.items()})
    m.sde(x, -K * x / (1 + x / 900) if saturable else -K * x)
    m.observe("y", pk.Normal(x, sd=1))
    return m


def predicted(m, *rows):
    return pk.predict(m, events(*rows)).PRED.to_numpy()


def bolus(amount, since):
    return amount * np.exp(-K * since)


def infusion(rate, length, since):
    return rate / K * (np.exp(-K * max(since - length, 0)) - np.exp(-K * since))


def at(*times):
    return [{"TIME": time} for time in times]


def dose(time, amount=100, **more):
    return {"TIME": time, "AMT": amount, **more}


@pytest.mark.parametrize(
    ("dosing", "rows", "expected"),
    [
        ({}, [dose(0), *at(6), dose(6), *at(6)], [bolus(100, 6), bolus(100, 6) + 100]),
        ({}, [dose(0, II=0.1, ADDL=3), *at(0.3)], [sum(bolus(100, s) for s in (0.3, 0.2, 0.1))]),
        ({"lag": 2}, [dose(0, II=6, ADDL=1), *at(1, 2, 8)], [0, 100, 100 + bolus(100, 6)]),
        ({}, [dose(0, 900), dose(1, EVID=4, II=5, ADDL=1), *at(7)], [bolus(100, 6) + bolus(100, 1)]),
        ({}, [dose(0, RATE=5), dose(3, 20, EVID=4, RATE=10), *at(9)], [infusion(10, 2, 6)]),
        ({"lag": 5}, [dose(0, II=1, ADDL=9), {"TIME": 3, "EVID": 3}, *at(9)], [0]),
        ({}, [dose(0), *at(8), dose(0, EVID=4), *at(2)], [bolus(100, 8), bolus(100, 2)]),
        ({"lag": 1, "bioavailability": "F"}, [dose(0, F=0.5), dose(0, F=0.2), {"TIME": 3, "F": 1}], [bolus(70, 2)]),
        ({"bioavailability": 0.5, "rate": 10}, [dose(0, RATE=-1), *at(7)], [infusion(10, 5, 7)]),
        ({"bioavailability": 0.5}, [dose(0, RATE=10), *at(7)], [infusion(10, 5, 7)]),
        ({"bioavailability": 0.5, "duration": 4}, [dose(0, RATE=-2), *at(7)], [infusion(12.5, 4, 7)]),
        ({"bioavailability": 0.5}, [dose(0, DUR=4), *at(7)], [infusion(12.5, 4, 7)]),
        ({"bioavailability": 0}, [dose(0, RATE=10), *at(7)], [0]),
        ({"rate": 3, "duration": 9}, [dose(0), *at(7)], [bolus(100, 7)]),
        ({}, [dose(0, 0, RATE=10, SS=1), *at(0, 4)], [10 / K, bolus(10 / K, 4)]),
        ({}, [dose(0, 900, II=1, ADDL=9), dose(2, SS=1, II=6), *at(5)], [bolus(100, 3) / (1 - bolus(1, 6))]),
        (
            {},
            [dose(0, SS=1, II=24, ADDL=1), dose(12, 50, SS=2, II=24), *at(25)],
            [(bolus(100, 1) + bolus(50, 13)) / (1 - bolus(1, 24))],
        ),
    ],
)
def test_rules_of_dosing(dosing, rows, expected):
    np.testing.assert_allclose(predicted(model(**dosing), *rows), expected, rtol=1e-7, atol=1e-9)


regimens = st.fixed_dictionaries(
    {
        "saturable": st.booleans(),
        "lag": st.sampled_from([0, 0.7, 6, 15.5]),
        "interval": st.sampled_from([6, 12, 7.3]),
        "rate": st.sampled_from([0, 50, 5, 100 / 12]),
        "times": st.lists(st.floats(0.01, 40), min_size=1, max_size=4).map(sorted),
    }
)


def on(regimen, *rows):
    ordered = sorted([*at(*regimen["times"]), *rows], key=lambda row: row["TIME"])
    return predicted(model(regimen["saturable"], lag="LAG"), *({**row, "LAG": regimen["lag"]} for row in ordered))


@seeded
@given(regimens)
def test_addl_is_its_explicit_rows(r):
    explicit = [dose(i * r["interval"], RATE=r["rate"]) for i in range(4)]
    np.testing.assert_allclose(on(r, dose(0, RATE=r["rate"], II=r["interval"], ADDL=3)), on(r, *explicit), 1e-7, 1e-9)


@seeded
@given(regimens)
def test_steady_state_is_a_long_run_in(r):
    run_in = dose(-80 * r["interval"], RATE=r["rate"], II=r["interval"], ADDL=80)
    np.testing.assert_allclose(on(r, dose(0, RATE=r["rate"], II=r["interval"], SS=1)), on(r, run_in), 1e-6)


@seeded
@given(regimens, st.floats(0.01, 40))
def test_a_row_that_does_nothing_changes_nothing(r, time):
    doses = dose(0, RATE=r["rate"], II=r["interval"], ADDL=3)
    np.testing.assert_allclose(on(r, doses, {"TIME": time, "EVID": 2}), on(r, doses), 1e-7, 1e-9)


@pytest.mark.parametrize(("carry", "exposure"), [("backward", 2 * 3 + 4 * 1), ("forward", 2 * 5 + 4 * 3)])
def test_covariates_between_rows(carry, exposure):
    m = pk.Model()
    x = m.state("x")
    m.sde(x, -0.01 * m.covariate("WT", carry) * x)
    m.observe("y", pk.Normal(x, sd=1))
    rows = [dose(0, WT=5), {"TIME": 2, "EVID": 2, "WT": 3}, {"TIME": 6, "WT": 1}]
    assert predicted(m, *rows)[0] == pytest.approx(100 * np.exp(-0.01 * exposure))


@pytest.mark.parametrize(
    ("start", "rows", "elapsed"),
    [(None, at(7), 7), (None, [dose(5, 0.0), *at(7)], 2), ("first_row", at(5, 7), 2), (-1, at(7), 8)],
)
def test_where_paths_start(start, rows, elapsed):
    m = pk.Model(start=start)
    x = m.state("x")
    m.sde(x, 1)
    m.observe("y", pk.Normal(x, sd=1))
    assert predicted(m, *({**row, "AMT": 1e-30} if "AMT" in row else row for row in rows))[-1] == pytest.approx(elapsed)


def test_predictions_come_in_the_order_of_the_file():
    frame = pd.DataFrame({"ID": [2, 1, 2, 1], "TIME": [0, 0, 1, 2], "AMT": [10, 20, 0, 0]})
    np.testing.assert_allclose(pk.predict(model(), frame).PRED, [bolus(10, 1), bolus(20, 2)])


@pytest.mark.parametrize(
    ("m", "rows", "message"),
    [
        (model(), [dose(0, CMT=3), *at(1)], "CMT is no state"),
        (model(), [dose(0, RATE=-2), *at(1)], r"m\.dosing\(state, duration"),
        (model(lag=-1), [dose(0), *at(1)], "subject 1 at time 0.*lag"),
        (model(), [{"TIME": 1, "CMT": 1}, {"TIME": 2, "CMT": 2}], "several values of CMT"),
        (model(lag="LAG"), [dose(0, LAG=1), dose(1), dose(2, LAG=2), *at(3)], "LAG has no value.*row 1"),
        (model(saturable=True), [dose(0, 9000, SS=1, II=1), *at(1)], "no steady state"),
    ],
)
def test_tables_that_do_not_fit_the_model(m, rows, message):
    with pytest.raises(pk.PkfilterError, match=message):
        predicted(m, *rows)
