import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp
from scipy.stats import gamma

import pkfilter as pk
from pkfilter.model.evaluate import evaluate_all

TIMES = np.array([0.25, 0.5, 1, 2, 4, 8, 12, 18, 24])


def values(model):
    return {parameter.name: parameter.value for parameter in model.spec.parameters}


def drift(model):
    """The drift at zero effects, as a function of the amounts."""
    states, known = model.spec.states, values(model)

    def slopes(_, amounts):
        given = {"parameter": known, "state": dict(zip((state.name for state in states), amounts, strict=True))}
        return evaluate_all([state.drift for state in states], lambda leaf: given.get(leaf.op, {}).get(leaf.name, 0))

    return slopes


def amounts(model):
    """Each state's amount at TIMES, after a unit dose into the first."""
    start = np.eye(len(model.spec.states))[0]
    return solve_ivp(drift(model), (0, 24), start, t_eval=TIMES, rtol=1e-9, atol=1e-12).y


def test_every_combination_is_built_or_refused():
    for size, absorption, elimination, noise, error in itertools.product(
        (1, 3),
        ("iv", "first_order", "lagged", "transit"),
        ("linear", "saturable"),
        ("none", "additive", "proportional", "clearance", "absorption"),
        ("additive", "proportional", "combined", "lognormal", "student"),
    ):
        options = {"elimination": elimination, "noise": noise, "error": error}
        if (absorption, noise) == ("iv", "absorption") or (noise, error) == ("additive", "lognormal"):
            with pytest.raises(pk.ModelError):
                pk.compartment_model(size, absorption, **options)
            continue
        spec = pk.compartment_model(size, absorption, **options).spec
        assert spec.states[absorption != "iv"].name == "central"
        assert len(spec.motions) == (noise != "none")


def test_first_order_absorption_is_the_bateman_curve():
    model = pk.compartment_model(1, "first_order", start={"ka": 2, "cl": 3, "v": 10})
    np.testing.assert_allclose(amounts(model)[1], 2 / 1.7 * (np.exp(-0.3 * TIMES) - np.exp(-2 * TIMES)), rtol=1e-6)


def test_transit_times_are_gamma_with_the_mean_mtt():
    model = pk.compartment_model(1, "transit", transits=4, effects=(), start={"mtt": 3, "cl": 0})
    np.testing.assert_allclose(amounts(model)[1], gamma(5, scale=3 / 5).cdf(TIMES), atol=1e-7)


def test_three_compartments_have_the_textbook_rate_matrix():
    slopes = drift(pk.compartment_model(3, start={"cl": 1, "v": 2, "q2": 3, "v2": 4, "q3": 5, "v3": 8}))
    expected = [[-9 / 2, 3 / 4, 5 / 8], [3 / 2, -3 / 4, 0], [5 / 2, 0, -5 / 8]]
    np.testing.assert_allclose(np.transpose([slopes(0, unit) for unit in np.eye(3)]), expected)


def test_saturable_elimination_has_no_pole_under_additive_noise():
    slopes = drift(pk.compartment_model(elimination="saturable", noise="additive", start={"vmax": 6, "km": 2, "v": 1}))
    assert (slopes(0, [2])[0], slopes(0, [-2])[0]) == (-3, 3)


@pytest.mark.parametrize(("noise", "expected"), [("clearance", [-1, 1 - 0.2]), ("absorption", [-2, 2 - 0.1])])
def test_the_wandering_state_scales_one_rate(noise, expected):
    slopes = drift(pk.compartment_model(1, "first_order", noise=noise, start={"ka": 1, "cl": 1, "v": 10, "theta": 3}))
    np.testing.assert_allclose(slopes(0, [1, 1, np.log(2)]), [*expected, -3 * np.log(2)])


def test_effect_laws():
    assert pk.compartment_model(1, "lagged").spec.effect_names == pk.compartment_model(1, "oral").spec.effect_names
    assert "corr_cl_v" in values(pk.compartment_model(correlated=True))
    assert {"share_low", "cl_ratio"} <= set(values(pk.compartment_model(mixture="cl")))
    assert values(pk.compartment_model(law="student", start={"df": 5}))["df"] == 5
    assert [block.df.value for block in pk.compartment_model(law=pk.StudentT(df=4), effects="v").spec.blocks] == [4]


@pytest.mark.parametrize(
    "options",
    [
        {"compartments": 4},
        {"absorption": "nasal"},
        {"transits": 2},
        {"effects": ["ka"]},
        {"effects": "cl", "correlated": True},
        {"effects": (), "law": "student"},
        {"law": "cauchy"},
        {"start": {"ka": 1}},
    ],
)
def test_bad_options(options):
    with pytest.raises(pk.OptionError):
        pk.compartment_model(**options)


def study(curve, time_unit, **dose):
    """Twenty noisy subjects with V = 40 and k = 0.15 per hour, and one sample a thousand times too high."""
    rng = np.random.default_rng(1)
    frame = pk.Design(TIMES * time_unit, pk.Dose(100, **dose), subjects=20).to_frame()
    sampled = frame["EVID"] == 0
    frame.loc[sampled, "DV"] = 100 / 40 * np.tile(curve(TIMES), 20) * rng.lognormal(0, 0.15, sampled.sum())
    frame.loc[3, "DV"] *= 1000
    return frame


def bolus(t):
    return np.exp(-0.15 * t) * (t > 0)


def oral(t):
    return 1.2 / 1.05 * (bolus(t) - np.exp(-1.2 * t))


@pytest.mark.parametrize("unit", [1, 60])
@pytest.mark.parametrize(
    ("absorption", "curve", "dose"),
    [
        ("iv", bolus, {}),
        (
            "iv",
            lambda t: -np.expm1(-0.15 * np.minimum(t, 3)) / 0.45 * np.exp(-0.15 * np.maximum(t - 3, 0)),
            {"duration": 3},
        ),
        ("iv", lambda t: bolus(t) + bolus(t - 8) + bolus(t - 16), {"every": 8, "count": 3}),
        ("first_order", oral, {}),
        ("first_order", lambda t: sum(oral(t + 6 * n) for n in range(99)), {"every": 6, "steady_state": True}),
    ],
)
def test_start_values_are_near_the_truth_in_any_time_unit(absorption, curve, dose, unit):
    dose = {name: value * unit if name in ("duration", "every") else value for name, value in dose.items()}
    found = values(pk.compartment_model(1, absorption, data=study(curve, unit, **dose)))
    truth = {"cl": 6 / unit, "v": 40} | ({} if absorption == "iv" else {"ka": 1.2 / unit})
    assert {name: found[name] for name in truth} == pytest.approx(truth, rel=0.4)  # two steps of the grid


def test_the_lag_starts_before_the_first_sample():
    assert 0 < values(pk.compartment_model(1, "lagged", data=study(oral, 1)))["lag"] < TIMES[0]


def test_data_that_cannot_serve():
    frame = pd.DataFrame({"ID": 1, "TIME": [0, 1], "AMT": [1, 0], "DV": [np.nan, 0]})
    with pytest.raises(pk.DataError, match="positive sample"):
        pk.compartment_model(data=frame)
    with pytest.raises(pk.DataError, match=r"log-normal.*row 1"):
        pk.compartment_model(data=frame, error="lognormal")
