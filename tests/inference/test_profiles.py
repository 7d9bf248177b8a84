import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.stats import chi2, norm

import pkfilter as pk
from pkfilter.likelihood.surface import Surface
from pkfilter.model.values import with_values
from tests.inference import slopes


def assert_ends(profile, exact):
    """Within four Monte Carlo errors, and the 1% of the width that the searches' tolerances allow."""
    assert profile.status == ("found", "found")
    allowed = 4 * np.array(profile.mcse) + 0.01 * (exact[1] - exact[0])
    assert (np.abs(np.subtract(profile.interval, exact)) < allowed).all()


@pytest.mark.parametrize(("name", "level"), [("beta", 0.95), ("omega_slope", 0.95), ("sigma", 0.8)])
def test_interval_matches_the_closed_form(name, level):
    y, fit = slopes.study()
    profile, value = pk.profile(fit, name, level, workers=1), fit.params[name]
    exact = [
        slopes.exact_end(y, lambda v: slopes.maximum(y, {name: v})[0], value, outer, level)
        for outer in (0.2 * value, 2 * value)
    ]
    assert_ends(profile, exact)
    assert profile.table["value"].is_monotonic_increasing
    assert profile.table["drop"].iloc[[0, -1]].min() > profile.cutoff


def test_a_derived_quantity_in_each_of_its_forms():
    y, fit = slopes.study()

    def at(ratio):
        return slopes.maximum(y, {"omega_slope": 0}, lambda p: p | {"omega_slope": ratio * p["beta"]})[0]

    value = fit.params["omega_slope"] / fit.params["beta"]
    exact = [slopes.exact_end(y, at, value, outer) for outer in (0.3 * value, 3 * value)]
    forms = {"text": "omega_slope / beta", "function": lambda p: p["omega_slope"] / p["beta"]}
    for profile in pk.profile(fit, forms, workers=1).values():
        assert_ends(profile, exact)


def test_theophylline_against_its_exact_intervals():
    m = pk.Model()
    ka, cl, v = m.lognormal("ka", 1, sd=0.3), m.lognormal("cl", 2, sd=0.3), m.lognormal("v", 20, sd=0.3)
    gut, central = m.state("gut"), m.state("central")
    m.sde(gut, drift=-ka * gut)
    m.sde(central, drift=ka * gut - cl / v * central, diffusion=m.parameter("sigma", 5, lower=0))
    m.observe("conc", pk.Normal(central / v, sd=m.parameter("add_sd", 1, lower=0)))
    fit = pk.fit(m, pk.datasets.theophylline(), seed=1)
    profiles = pk.profile(fit, ["sigma", "omega_v", "cl", math.log(2) * v / cl], workers=1)
    for name, (low, high) in {"sigma": (0, 5.686), "omega_v": (0.0651, 0.2429), "cl": (2.295, 3.303)}.items():
        assert profiles[name].interval == pytest.approx((low, high), abs=0.02 * (high - low))
    assert profiles["sigma"].status == ("bound", "found")
    assert profiles.table["estimate"].iloc[-1] == pytest.approx(math.log(2) * fit.params["v"] / fit.params["cl"])
    assert len(profiles.plot().axes) == 4
    plt.close("all")


def test_the_monte_carlo_error_is_the_spread_over_seeds():
    fit = slopes.study()[1]
    runs = [pk.profile(fit, "omega_slope", seed=seed, workers=1) for seed in range(12)]
    spread = np.std([run.interval for run in runs], axis=0, ddof=1)
    claimed = np.sqrt(np.mean(np.square([run.mcse for run in runs]), axis=0))
    assert ((spread > 0.4 * claimed) & (spread < 2.5 * claimed)).all()


def test_the_result_does_not_depend_on_the_workers():
    fit = slopes.study()[1]
    with ThreadPoolExecutor(2) as pool:
        pooled = pk.profile(fit, executor=pool)
    pd.testing.assert_frame_equal(pooled.table, pk.profile(fit, workers=1).table, check_exact=True)
    assert list(pooled) == list(slopes.TRUTH)


def test_a_ridge_is_flat_and_what_it_leaves_alone_is_found():
    fit = slopes.dosed_fit(slopes.oral(bioavailability=True))
    ridge, ratio = pk.profile(fit, ["cl", "cl / f"], workers=1).values()
    assert (ridge.status.high, ridge.interval) == ("flat", (0, math.inf))
    held = pk.profile(pk.fit(fit, fit.data, fixed={"f": 1}, seed=1), "cl", workers=1)
    assert_ends(ratio, held.interval)


def test_df_reaches_the_normal_law_and_a_correlation_stays_inside_its_bounds():
    df, corr = pk.profile(slopes.dosed_fit(slopes.oral(df=30, corr=0.5)), ["df", "corr_cl_v"], workers=1).values()
    assert (df.status.high, df.interval.high) == ("bound", math.inf)
    assert -1 < corr.interval.low < corr.estimate < corr.interval.high < 1
    assert df.plot().axes[0].get_xlabel() == "1 / df"
    plt.close("all")


def test_shares_match_the_closed_form():
    generator = np.random.default_rng(1)
    y = generator.normal(3.0 * (generator.random(80) < 0.3))
    fit = pk.fit(slopes.two_groups(), slopes.frame(y[:, None], [1.0]), seed=1)
    high, low = pk.profile(fit, ["share_high", "share_low"], workers=1).values()

    def at(share):
        def loss(p):
            return -np.log(share * norm.pdf(y, p[0] + p[1], p[2]) + (1 - share) * norm.pdf(y, p[0], p[2])).sum()

        return -minimize(loss, [0, 3, 1], method="Nelder-Mead").fun

    assert [fit.loglik.value - at(end) for end in high.interval] == pytest.approx([high.cutoff] * 2, abs=0.03)
    assert_ends(low, 1 - np.array(high.interval[::-1]))


def test_a_contour_lies_where_the_exact_likelihood_has_dropped():
    y, fit = slopes.study()
    contour = pk.profile(fit, ("sigma", "add_sd"), workers=1)
    found = contour.table[contour.table["status"] == "found"]
    drops = [slopes.maximum(y)[0] - slopes.maximum(y, dict(row))[0] for _, row in found.iloc[:, :2].iterrows()]
    assert len(found) >= 12
    assert drops == pytest.approx([chi2.ppf(0.95, 2) / 2] * len(found), abs=0.4)  # four times the error asked for
    assert contour.plot().axes[0].get_xlabel() == "sigma"
    plt.close("all")


def test_a_better_optimum_on_the_way_is_handed_back():
    y = np.array([3.0, 4.0, 5.0, 6.0, 7.0, 20.0, -10.0])
    fit = pk.fit(slopes.two_humps(), slopes.frame(y[:, None] + 3, [1.0]), seed=1)
    assert fit.params["a"] == pytest.approx(-1, abs=0.02)
    with pytest.warns(UserWarning, match="better optimum"):
        profile = pk.profile(fit, "a", workers=1)
    assert profile.better.loglik.value == pytest.approx(norm.logpdf(y, y.mean(), y.std()).sum(), abs=0.01)
    assert profile.estimate == profile.better.params["a"] > 2


def test_a_fit_that_stopped_short_is_finished():
    fit = slopes.study()[1]
    short = replace(fit, spec=with_values(fit.spec, {"beta": fit.params["beta"] + 0.1}))
    with pytest.warns(UserWarning, match="better optimum"):
        profile = pk.profile(short, "beta", workers=1)
    assert_ends(profile, pk.profile(fit, "beta", workers=1).interval)


@pytest.mark.parametrize("width", [0.15, math.inf])
def test_failed_points_do_not_end_the_profile_or_pass_for_its_end(monkeypatch, width):
    fit = slopes.study()[1]
    whole, sound = pk.profile(fit, "beta", workers=1), Surface.at
    first = whole.table["value"][whole.table["value"] > whole.estimate].iloc[0] - 0.05 * fit.se["beta"]

    def broken(self, values, start=None):
        point = sound(self, values, start)
        if 0 < values[0] - first < width * fit.se["beta"]:
            point.subjects[:] = np.nan
        return point

    monkeypatch.setattr(Surface, "at", broken)
    profile = pk.profile(fit, "beta", workers=1)
    assert profile.table["drop"].isna().any()
    if width < math.inf:
        assert_ends(profile, whole.interval)
    else:
        assert profile.status == ("found", "failed")
        assert math.isnan(profile.interval.high)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("betta", {}, "no parameter 'betta'"),
        ("beta.real", {}, "neither a parameter nor a formula"),
        ("print(beta)", {}, "neither a parameter nor a formula"),
        ("2 + 2", {}, "is fixed"),
        (lambda p: p["nothing"], {}, "must take the Series"),
        (("beta",), {}, "contour of two"),
        (("beta", "2 * beta"), {}, "determines the other"),
        ("beta", {"level": 95}, "level must be"),
        (3, {}, "Expected a parameter"),
    ],
)
def test_bad_requests_name_their_cause(target, options, message):
    with pytest.raises(pk.PkfilterError, match=message):
        pk.profile(slopes.study()[1], target, **options)
