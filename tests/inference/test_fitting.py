import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import pkfilter as pk
from tests import cases, oracles


@pytest.fixture(scope="module")
def study():
    return cases.saturable_study(20, seed=2)


@pytest.fixture(scope="module")
def saturable_fit(study):
    return pk.fit(cases.saturable(), study, seed=1)


def assert_same_place(fit, other, errors=0.1):
    assert fit.converged
    assert fit.on_bound == other.on_bound
    assert ((fit.params - other.params).abs() / other.se).max() < errors


def test_theophylline_has_its_maximum_at_no_additive_noise():
    """The exact figures come from a Kalman filter under Gauss–Hermite quadrature."""
    fit = pk.fit(cases.additive_theophylline(), pk.datasets.theophylline(), seed=1)
    names = ["ka", "cl", "v", "omega_ka", "omega_cl", "omega_v", "add_sd"]
    estimates = np.array([1.5794, 2.7480, 31.626, 0.6283, 0.2660, 0.1337, 0.7380])
    errors = np.array([0.3028, 0.2347, 1.4707, 0.1508, 0.0680, 0.0412, 0.0563])
    assert (fit.converged, fit.on_bound, fit.params["sigma"]) == (True, ("sigma",), 0)
    assert fit.loglik.value == pytest.approx(-172.717, abs=0.1)
    assert (np.abs(fit.params[names] - estimates) < 0.1 * errors).all()
    np.testing.assert_allclose(fit.se[names], errors, rtol=0.1)
    assert "on its bound" in fit.summary()
    assert fit.bic - fit.aic == pytest.approx(8 * (np.log(12) - 2))


def test_noise_on_absorption_is_found_from_a_low_start():
    fit = pk.fit(cases.wandering_absorption(), pk.datasets.theophylline(), {"sigma": 0.5}, seed=1)
    assert fit.converged
    assert fit.loglik.value > -129.8


@pytest.mark.parametrize("factor", [1, 3, 1 / 3])
def test_seeds_and_starts_reach_the_same_place(study, saturable_fit, factor):
    starts = {p.name: factor * p.value for p in cases.saturable().spec.parameters}
    assert_same_place(pk.fit(cases.saturable(), study, starts, seed=2), saturable_fit)


def test_a_value_close_to_zero_does_not_pass_for_a_saddle():
    """One value here is 0.008, which makes the likelihood sharply curved where the additive error vanishes."""
    fits = [pk.fit(cases.saturable(), cases.saturable_study(20), seed=seed) for seed in (1, 2)]
    assert all(fit.converged for fit in fits)
    assert abs(fits[0].loglik.value - fits[1].loglik.value) < 0.25


def test_a_start_at_zero_sds_does_not_stay_there(study, saturable_fit):
    assert_same_place(pk.fit(cases.saturable(), study, {"sigma": 0, "omega_v": 0}, seed=3), saturable_fit)


@pytest.mark.parametrize(("filter", "errors"), [("auto", 0.1), ("bootstrap", 0.4)])
def test_the_maximum_of_an_exact_likelihood(filter, errors):
    m = cases.geometric(omega=0)
    frame = pk.simulate(m, pk.Design([0.5, 1, 2, 4, 8], pk.Dose(100), 20), seed=1)
    exact = optimize.minimize(
        lambda x: -oracles.geometric_loglik(frame, 100, x[0], 0, *x[1:]), [0.2, 0.2, 0.1], tol=1e-4
    )
    fit = pk.fit(m, frame, {"k": 0.5, "sigma": 0.1}, filter=filter, seed=1)
    assert fit.converged
    assert (np.abs(fit.params - exact.x) < errors * fit.se).all()
    oracles.assert_close(fit.loglik, oracles.geometric_loglik(frame, 100, fit.params["k"], 0, *fit.params[1:]))


def test_an_error_that_vanishes_leaves_the_other_estimates_sound():
    m = cases.geometric(log_sd=0.01)
    frame = pk.simulate(m, pk.Design([0.5, 1, 2, 4, 8], pk.Dose(100), 20), seed=3)
    fit = pk.fit(m, frame, {"log_sd": 0.1}, seed=1)
    assert fit.converged
    assert fit.params["log_sd"] < 0.05
    assert 0.01 < fit.se["sigma"] < 0.03


def test_a_long_record_that_needs_resampling():
    m = pk.Model()
    amount, wander = m.state("amount"), m.state("wander")
    m.sde(amount, -m.parameter("k", 0.13, lower=0) * pk.exp(wander) * amount)
    m.sde(wander, -0.3 * wander, m.parameter("sigma", 0.3, lower=0))
    m.observe("y", pk.LogNormal(amount, sd=m.parameter("sd", 0.08, lower=0)))
    frame = pk.simulate(m, pk.Design(np.arange(1, 400) * 4.1, pk.Dose(500, every=24, count=70)), seed=1)
    fit = pk.fit(m, frame, {"k": 0.2, "sigma": 0.15}, seed=1, mcse=0.2)
    assert fit.converged
    assert (np.abs(fit.params - [0.13, 0.3, 0.08]) < 3.5 * fit.se).all()


def static_study(declare, subjects, seed=1):
    m = pk.Model()
    m.observe("y", pk.Normal(declare(m), sd=m.parameter("sd", 0.3, lower=0)))
    return m, pk.simulate(m, pk.Design([0, 1, 2, 3], subjects=subjects), seed=seed)


def assert_recovered(m, frame):
    fit, truth = pk.fit(m, frame, seed=1), pd.Series({p.name: p.value for p in m.spec.parameters})
    assert fit.converged
    assert (np.abs(fit.params - truth) < 3.5 * fit.se).all()
    return fit


def test_correlations_are_recovered():
    def declare(m):
        a, b, c = m.effects({"a": 1, "b": 0.5, "c": 0.2}, corr=[[1, 0.6, -0.3], [0.6, 1, 0.2], [-0.3, 0.2, 1]])
        return a + b * m.time + c * m.time**2

    m, frame = static_study(declare, 300)
    assert_recovered(m, frame)
    assert pk.fit(m, frame, fixed={"corr_b_c": -0.5}, seed=1).params["corr_b_c"] == -0.5


def test_shares_and_each_subjects_subgroup_are_recovered():
    def declare(m):
        low, _, high = m.subgroups({"low": 0.2, "middle": 0.5, "high": 0.3})
        return m.parameter("gap", 2.0) * (high - low) + m.effect("a", 0.3)

    m, frame = static_study(declare, 200)
    fit = assert_recovered(m, frame)
    assert fit.n_parameters == 5
    assert ((fit.individuals.p_low > 0.5) == frame.groupby("ID").low.first()).mean() > 0.97


def test_df_is_recovered_and_its_limits_are_named():
    def declare(m):
        return m.effect("a", 1, pk.StudentT(df=m.parameter("df", 4)))

    m, frame = static_study(declare, 400)
    assert "infinite mean" in assert_recovered(m, frame).summary()
    light = frame.assign(DV=frame.DV - frame.eta_a + np.linspace(-1, 1, 400)[frame.ID - 1])
    fit = pk.fit(m, light, seed=1)
    assert fit.params["df"] == np.inf
    assert "normal limit" in fit.summary()
    cauchy = frame.assign(DV=frame.DV - frame.eta_a + np.tan(np.linspace(-1.55, 1.55, 400))[frame.ID - 1])
    assert "towards 2" in pk.fit(m, cauchy, seed=1).summary()


def test_a_kinked_density_gives_sound_standard_errors():
    m = pk.Model()
    centre, b = m.parameter("mean", 1.0) + m.effect("a", 1.0), m.parameter("b", 0.2, lower=0)
    m.observe("y", pk.Custom(lambda y: -abs(y - centre) / b - pk.log(2 * b), centre))
    fit = assert_recovered(m, pk.simulate(m, pk.Design([1, 2, 3], subjects=40), seed=1))
    assert fit.se["mean"] == pytest.approx(fit.params["omega_a"] / np.sqrt(40), rel=0.1)


def test_individual_effects_are_the_conditional_means():
    m, frame = static_study(lambda m: m.individual("level", 2 + m.effect("a", 0.5)), 6)
    fit = pk.fit(m, frame.assign(MDV=(frame.ID == 6) * 1), fixed={"omega_a": 0.5, "sd": 0.3}, seed=1)
    variance = 1 / (4 + 4 / 0.09)
    expected = np.append((frame.groupby("ID").DV.sum() - 8)[:5] / 0.09 * variance, 0)
    np.testing.assert_allclose(fit.individuals.eta_a, expected, atol=0.005)
    np.testing.assert_allclose(fit.individuals.eta_a_sd, [variance**0.5] * 5 + [0.5], rtol=0.03)
    np.testing.assert_allclose(fit.individuals.level, 2 + fit.individuals.eta_a)


def test_the_callable_is_smooth_repeatable_and_right_far_away(study):
    m = cases.saturable()
    likelihood = pk.Likelihood(m, study, seed=1)
    first = likelihood(likelihood.x0)
    far = {"ka": 0.5, "vmax": 10, "sigma": 0.4, "omega_v": 0.6}
    assert likelihood(likelihood.x(far)) == pytest.approx(-pk.loglik(m, study, far, seed=1).value, abs=0.3)
    assert likelihood(likelihood.x0) == first
    numerical = optimize.approx_fprime(likelihood.x0, likelihood, 1e-7)
    np.testing.assert_allclose(likelihood.gradient(likelihood.x0), numerical, atol=0.02)
    for corner in np.array(likelihood.bounds).T:
        assert np.isfinite(likelihood(corner))


def test_scipy_minimises_the_callable_from_no_noise(study, saturable_fit):
    likelihood = pk.Likelihood(cases.saturable(), study, {"sigma": 0}, seed=1)
    assert not likelihood.result(likelihood.x0).converged
    found = optimize.minimize(likelihood, likelihood.x0, jac=likelihood.gradient, bounds=likelihood.bounds, tol=1e-6)
    assert_same_place(likelihood.result(found.x), saturable_fit, 0.2)


def test_one_tiny_value_gives_the_additive_error_a_narrow_peak():
    fit = pk.fit(cases.saturable(), cases.saturable_study(50, seed=846491308), seed=1)
    assert fit.converged and 0 < fit.params["add_sd"] < 0.01 and np.isfinite(fit.se["add_sd"])
