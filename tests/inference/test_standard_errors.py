import math

import numpy as np
import pytest
from scipy.stats import norm

import pkfilter as pk
from pkfilter.inference import curvature, newton, optimiser
from tests import cases
from tests.inference import slopes


def exact_sandwich(y, params):
    steps = 1e-4 * np.eye(len(params))

    def scores(values):
        def at(x):
            return slopes.law(dict(zip(params.index, x, strict=True))).logpdf(y)

        return np.array([at(values + step) - at(values - step) for step in steps]).T / 2e-4

    values = params.to_numpy()
    inverse = np.linalg.inv([(scores(values - step) - scores(values + step)).sum(axis=0) / 2e-4 for step in steps])
    return np.sqrt(np.diag(inverse)), np.sqrt(np.diag(inverse @ np.cov(scores(values).T) @ inverse) * len(y))


def test_observed_and_sandwich_errors_with_heavy_tails():
    generator = np.random.default_rng(3)
    y = slopes.law(slopes.TRUTH | {"omega_slope": 0}).rvs(150, random_state=generator)
    y += 0.4 * generator.standard_t(3, (150, 1)) * slopes.TIMES
    robust = pk.fit(slopes.model(), slopes.frame(y), se="sandwich", seed=1)
    observed, sandwich = exact_sandwich(y, robust.params)
    assert sandwich[1] > 1.3 * observed[1]
    assert robust.se.to_numpy() == pytest.approx(sandwich, rel=0.03)
    assert pk.standard_errors(robust, "observed").se.to_numpy() == pytest.approx(observed, rel=0.03)


def test_the_bootstrap_agrees_with_the_sandwich():
    y, fit = slopes.study()
    resampled = pk.standard_errors(fit, "bootstrap", replicates=50, workers=1)
    assert resampled.params.equals(fit.params)
    assert resampled.se["beta"] == pytest.approx(exact_sandwich(y, fit.params)[1][0], rel=3 / math.sqrt(2 * 50))
    row = pk.intervals(resampled, "beta", level=0.8).iloc[0]
    assert row["method"] == "percentile"
    assert resampled.bootstrap["beta"].between(row["low"], row["high"]).mean() == pytest.approx(0.8, abs=0.03)


def test_wald_intervals_respect_bounds():
    fit = slopes.dosed_fit(slopes.oral(df=4, corr=0.8), subjects=15)
    table, z = pk.intervals(fit), norm.ppf(0.975)
    value, error = fit.params, fit.se
    assert table.loc["cl", "high"] == pytest.approx(value["cl"] * math.exp(z * error["cl"] / value["cl"]))
    fisher = math.atanh(value["corr_cl_v"]) + z * error["corr_cl_v"] / (1 - value["corr_cl_v"] ** 2)
    assert table.loc["corr_cl_v", "high"] == pytest.approx(math.tanh(fisher))
    assert not table.loc["df", "low"] < 2
    slope = np.array([1 / value["v"], -value["cl"] / value["v"] ** 2])
    variance = slope @ fit.cov.loc[["cl", "v"], ["cl", "v"]] @ slope
    assert pk.intervals(fit, "cl / v")["se"].item() == pytest.approx(math.sqrt(variance), rel=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_one_sample_each_confounds_the_three_variances(seed):
    y = slopes.law(slopes.TRUTH, np.array([2.0])).rvs(100, random_state=np.random.default_rng(seed))
    fit = pk.fit(slopes.model(), slopes.frame(y[:, None], [2.0]), seed=seed)
    assert fit.confounded == (("omega_slope", "sigma", "add_sd"),)
    assert fit.se["beta"] == pytest.approx(y.std() / 20, rel=0.03)
    assert pk.intervals(fit).loc["sigma", "method"] == "not identified"


@pytest.mark.parametrize("subjects", [5, 30])
def test_bioavailability_is_confounded_with_clearance_and_volume(subjects):
    fit = slopes.dosed_fit(slopes.oral(bioavailability=True), subjects)
    held = pk.fit(fit, fit.data, fixed={"f": 1}, seed=1)
    assert (fit.confounded, held.confounded) == ((("cl", "v", "f"),), ())
    assert fit.se["omega_cl"] == pytest.approx(held.se["omega_cl"], rel=0.05)


def test_a_strong_correlation_is_not_a_ridge():
    m = pk.Model()
    z = m.state("z", initial=m.parameter("base", 1.0) + m.parameter("trend", 0.1) * m.covariate("X"))
    m.sde(z, drift=0)
    m.observe("y", pk.Normal(z, sd=m.parameter("sd", 1.0, lower=0)))
    generator = np.random.default_rng(1)
    x = generator.normal(100, 1, 60)
    fit = pk.fit(m, slopes.frame(generator.normal(1 + 0.1 * x)[:, None], [1.0]).assign(X=x), seed=1)
    assert fit.se["trend"] == pytest.approx(fit.params["sd"] / x.std() / math.sqrt(60), rel=0.02)


def test_several_starts_leave_a_lesser_maximum():
    y = np.array([7.0, 8.0, 9.0, 6.0])
    data = slopes.frame(y[:, None], [1.0])
    best = norm.logpdf(y, y.mean(), y.std()).sum()
    assert pk.fit(slopes.two_humps(), data, seed=1).loglik.value < best - 1
    for starts in ([{"a": 3.0}], 6):
        fit = pk.fit(slopes.two_humps(), data, {"a": 0.8}, starts=starts, workers=1, seed=1)
        assert fit.loglik.value == pytest.approx(best, abs=0.01)
        assert fit.starts["loglik"][0] < best - 1


def test_a_checkpoint_resumes_at_the_optimum(tmp_path):
    data, path = slopes.study()[1].data, tmp_path / "search.json"
    first, second = (pk.fit(slopes.model(), data, {"beta": 30}, checkpoint=path, seed=1) for _ in range(2))
    assert second.evaluations < first.evaluations
    assert (abs(second.params - first.params) < 0.2 * first.se).all()


def test_separate_fits_are_each_subjects_least_squares():
    y = slopes.study()[0][:5].copy()
    y[2] = np.nan
    result = pk.fit_subjects(slopes.model(), slopes.frame(y), fixed={"sigma": 0}, workers=1, seed=1)
    exact = y @ slopes.TIMES / (slopes.TIMES @ slopes.TIMES)
    assert list(result.params) == ["beta", "add_sd"]
    assert result.params["beta"].to_numpy() == pytest.approx(exact, abs=0.005, nan_ok=True)
    assert result.table["status"][3] == "no observations"
    assert result.summary.loc["beta", "median"] == pytest.approx(np.nanmedian(exact), abs=0.005)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"se": "robust"}, "se is one of"), ({"starts": 0}, "whole number"), ({"starts": 2, "checkpoint": "x"}, "either")],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(pk.OptionError, match=message):
        pk.fit(slopes.model(), slopes.study()[1].data, **options)


@pytest.mark.parametrize("fixed", [{}, {"sigma": 0.2, "log_sd": 0.1}])
def test_reweighted_draws_find_the_same_optimum_and_curvature(monkeypatch, fixed):
    data = pk.simulate(cases.geometric(), pk.Design([1, 2, 4, 8], pk.Dose(10), 300), seed=1)
    observed = pk.fit(cases.geometric(), data, fixed=fixed, seed=1)
    monkeypatch.setattr(newton, "_ROUGH", 0.0)
    monkeypatch.setattr(optimiser, "_DEAR", 0.0)
    rough = pk.fit(cases.geometric(), data, fixed=fixed, seed=1)
    assert rough.converged and rough.evaluations != observed.evaluations
    assert ((rough.params - observed.params) / observed.se).abs().max() < 0.1
    np.testing.assert_allclose(rough.se, observed.se, rtol=0.03)


@pytest.mark.parametrize(
    "settings", [{"_NOISY": -1.0}, {"_WEAK": np.inf, "_NEGLIGIBLE": -np.inf}], ids=["long steps", "more draws"]
)
def test_the_remedies_for_a_noisy_curvature_leave_a_clean_one_alone(monkeypatch, settings):
    data = pk.simulate(cases.geometric(), pk.Design([1, 2, 4, 8], pk.Dose(10), 100), seed=1)
    plain = pk.fit(cases.geometric(), data, seed=1)
    for name, value in settings.items():
        monkeypatch.setattr(curvature, name, value)
    remedied = pk.fit(cases.geometric(), data, seed=1)
    assert (remedied.se != plain.se).any()
    np.testing.assert_allclose(remedied.se, plain.se, rtol=0.03)


def test_root_noise_that_reaches_zero_gives_steady_standard_errors():
    """Paths that touch zero make the surface jagged."""
    m = pk.Model()
    gut, body, ka = m.state("gut"), m.state("body"), m.lognormal("ka", 1, sd=0.4)
    m.sde(gut, -ka * gut)
    m.sde(body, ka * gut - m.lognormal("k", 0.2, sd=0.3) * body, m.parameter("sigma", 1, lower=0) * pk.sqrt(body))
    m.observe("y", pk.Normal(body / 30, sd=m.parameter("sd", 0.3, lower=0)))
    data = pk.simulate(m, pk.Design(cases.TIMES, pk.Dose(320), 30), seed=1)
    fits = [pk.fit(m, data, seed=seed) for seed in range(3)]
    errors = np.array([fit.se for fit in fits])
    assert all(fit.converged for fit in fits) and (errors.max(axis=0) < 2 * errors.min(axis=0)).all()
