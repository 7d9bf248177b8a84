"""How close the guides and the proposals come to the posterior, in draws rather than in seconds."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pkfilter as pk
from pkfilter.likelihood.following import transport
from pkfilter.likelihood.mixtures import laplace_mixtures
from pkfilter.likelihood.problem import Options, Problem
from pkfilter.likelihood.recentring import recentred
from pkfilter.likelihood.steps import choose_steps
from pkfilter.likelihood.tuning import plain_sampler
from pkfilter.model.values import resolve
from tests import cases
from tests.oracles import assert_close, effect_density, gaussian, samples


def path_spread(m, design, passes, **options):
    """The SD of the log weights of guided paths, at effects two posterior SDs from the mode in each direction."""
    problem = Problem(m.spec, pk.read_data(pk.simulate(m, design, seed=1)), Options(filter="guided", **options))
    values = resolve(m.spec)
    sampler = plain_sampler(choose_steps(problem, values, 0.05)[0])
    effects = sampler.modes.effects + 2 * sampler.modes.factors.sum(axis=2)
    given, keys = np.repeat(effects, 256, axis=0), problem.keys("test")
    sampler = replace(sampler, passes=passes * sampler.passes)
    draws = sampler.draw(values, problem.tasks, keys, 256, 256, given=given, keep=("controls",))
    return (draws.log_weights - np.log(draws.controls)).std()


def exchange(curved=False):
    """Given its effects it is linear and Gaussian, with two noises, a random start and two endpoints."""
    m = pk.Model()
    k, back = m.lognormal("k", 0.5, sd=0.5), m.lognormal("back", 0.3, sd=0.5)
    gut, near, far = m.state("gut"), m.state("near", pk.Normal(1, sd=0.5)), m.state("far")
    m.sde(gut, -2 * gut * (1 + 1e-9 * gut if curved else 1))
    m.sde(near, 2 * gut - k * near + back * far, m.lognormal("sigma", 0.4, sd=0.5))
    m.sde(far, 0.5 * k * near - back * far, 0.2)
    m.observe("near", pk.Normal(near, sd=0.2))
    m.observe("total", pk.Normal(near + far, sd=0.3))
    return m


@pytest.mark.parametrize(
    ("curved", "options", "most"), [(False, {}, 1e-5), (False, {"scheme": "euler", "dt": 0.1}, 1e-5), (True, {}, 0.05)]
)
def test_a_draws_own_guide_is_the_posterior_of_a_linear_path(curved, options, most):
    """A drift that is curved at all takes adaptive steps, whose tangents are approximate."""
    design = pk.Design({"near": [0.5, 2, 6], "total": [2, 4]}, pk.Dose(5, every=3, count=2))
    assert path_spread(exchange(curved), design, 1, **options) < most < 0.2 < path_spread(exchange(curved), design, 0)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_saturable_likelihood_needs_few_draws(seed):
    result = pk.loglik(cases.saturable(), cases.saturable_study(seed=seed), mcse=0.02, seed=1)
    assert result.mcse <= 0.02
    assert (result.subjects.draws * result.subjects.particles).mean() < 3000


def lagged(sigma):
    m = pk.Model()
    x = m.state("x")
    m.dosing(x, lag=m.lognormal("lag", 1.0, sd=0.4))
    m.sde(x, -0.5 * x, sigma * x if sigma else 0)
    return m, x


def test_a_random_lag_under_proportional_noise():
    m, x = lagged(0.15)
    m.observe("y", pk.LogNormal(x, sd=0.05))
    frame, eta = pk.simulate(m, pk.Design([5, 6, 9], pk.Dose(100), 20), seed=1), np.linspace(-2, 1.6, 361)
    exact = 0.0
    for t, y in samples(frame):
        spans = (t - lag for lag in np.exp(eta))
        laws = ((np.log(100) - (0.5 + 0.15**2 / 2) * s, 0.15**2 * np.minimum.outer(s, s)) for s in spans)
        terms = [gaussian(np.log(y), mean, noise + 0.05**2 * np.eye(3)) for mean, noise in laws]
        exact += special.logsumexp(terms + effect_density(0.4)(eta)) + np.log(0.01) - np.log(y).sum()
    assert_close(pk.loglik(m, frame, seed=1, mcse=0.02), exact)


def test_every_subject_is_searched_for_a_mode_beyond_a_kink():
    """Until the lag passes the first sample, nothing shows that the dose had not arrived by then."""
    m, x = lagged(0)
    m.observe("y", pk.Normal(x, sd=0.7))
    frame, eta = pk.simulate(m, pk.Design([1.8, 6], pk.Dose(10), 100), seed=1), np.linspace(-2.5, 2.5, 50_001)
    exact = []
    for t, y in samples(frame):
        spans = t - np.exp(eta)[:, None]
        terms = -0.5 * (((y - 10 * np.exp(-0.5 * spans) * (spans >= 0)) / 0.7) ** 2).sum(axis=1)
        exact.append(special.logsumexp(terms + effect_density(0.4)(eta)) + np.log(1e-4 / (2 * np.pi * 0.49)))
    subjects = pk.loglik(m, frame, seed=1).subjects
    assert (abs(subjects.loglik - exact) < 5 * subjects.mcse + 0.02).all()


def test_heavy_tailed_errors_under_noise_against_a_filter_on_a_grid():
    m = pk.Model()
    z = m.state("z", 0)
    m.sde(z, 0, 0.6)
    m.observe("y", pk.StudentT(z, sd=0.3, df=4))
    frame, grid, exact = pk.simulate(m, pk.Design(range(1, 11), subjects=30), seed=1), np.linspace(-9, 9, 901), 0.0
    moves = stats.norm.pdf(grid[:, None], grid, 0.6) * 0.02
    for _, values in samples(frame):
        mass = 1.0 * (abs(grid) < 0.01)
        for y in values:
            mass = moves @ mass * stats.t.pdf(y, 4, grid, 0.3 / 2**0.5)
        exact += np.log(mass.sum())
    assert_close(pk.loglik(m, frame, seed=1), exact)


def test_the_guide_reaches_a_second_mode():
    """Fast absorption from a low trough, or slow absorption from a high one."""
    m, design = cases.saturable(), pk.Design(cases.TIMES, pk.Dose(100, every=24, steady_state=True))
    frame = design.to_frame()
    frame.loc[frame.EVID == 0, "DV"] = [1.617, 1.849, 2.199, 3.259, 3.157, 2.896, 2.618, 1.661, 0.761, 0.141]
    params = {"ka": 1.6, "v": 33, "omega_v": 0.14, "vmax": 50, "omega_vmax": 0, "km": 9, "prop_sd": 0.043}
    frame["MDV"] = frame.EVID
    exact = pk.loglik(m, frame, params, filter="bootstrap", mcse=0.04, seed=1)
    for seed in range(4):
        found = pk.loglik(m, frame, params, seed=seed)
        assert abs(found.value - exact.value) < 4 * np.hypot(found.mcse, exact.mcse)


def test_a_path_that_is_trapped_far_above_its_value():
    """With a proportional error, the density falls on the way down to a negative value."""
    m = pk.Model()
    x = m.state("x", 4)
    m.sde(x, 0, 3)
    m.observe("y", pk.Normal(x, sd=pk.sqrt(0.1**2 + (0.08 * x) ** 2)))
    values = [4.1, 3.2, 5.5, 2.9, -1.4]
    frame = pd.DataFrame({"ID": range(5), "TIME": 1, "DV": values})
    problem, grid = Problem(m.spec, pk.read_data(frame), Options()), np.linspace(-20, 30, 50_001)
    sd = np.sqrt(0.1**2 + (0.08 * grid) ** 2)
    exact = [np.log(stats.norm.pdf(grid, 4, 3) @ stats.norm.pdf(y, grid, sd) * 1e-3) for y in values]
    np.testing.assert_allclose(choose_steps(problem, resolve(m.spec), 0.05)[0].laplace, exact, atol=0.1)


def test_moved_effects_keep_the_individual_parameters():
    m = pk.Model()
    a, b = m.effects({"a": 0.3, "b": 0.2}, corr=0.4)
    x = m.state("x", m.parameter("start", 5, lower=0) * pk.exp(b))
    m.sde(x, -pk.expit(m.parameter("rate", -1.0) + a) * x)
    m.observe("y", pk.Normal(x, sd=0.3))
    old, new = resolve(m.spec), {"omega_a": 0.4, "corr_a_b": 0.1, "start": 5.5, "rate": -0.8}
    problem = Problem(m.spec, pk.read_data(pk.simulate(m, pk.Design([1, 2], subjects=3), seed=1)), Options())
    matrices, shifts = transport(choose_steps(problem, old, 0.05)[0], old, resolve(m.spec, new)[None])
    before, after = (np.linalg.cholesky([[1, r], [r, 1]]) * [[sd], [0.2]] for sd, r in ((0.3, 0.4), (0.4, 0.1)))
    assert np.allclose(after @ matrices, before, atol=1e-3)
    assert np.allclose(shifts @ after.T, [-0.2, -np.log(1.1)], atol=1e-3)


def test_the_controls_add_no_bias_over_many_subjects():
    m = pk.Model()
    m.observe("y", pk.Normal(m.effect("level", 1), sd=0.1))
    frame = pk.simulate(m, pk.Design([1], subjects=4000), seed=1)
    result = pk.loglik(m, frame, seed=1)
    assert result.value == pytest.approx(-0.5 * (frame.DV**2 / 1.01 + np.log(2 * np.pi * 1.01)).sum(), abs=0.01)


def test_a_regression_finds_a_posterior_that_few_draws_reach():
    points = np.random.default_rng(0).standard_normal((1, 256, 3))
    mean, precision = np.array([2.0, -1.5, 0.5]), np.array([[3, 1, 0], [1, 2, 0], [0, 0, 0.8]])
    log_weights = 0.5 * (points**2).sum(axis=2) - 0.5 * ((points - mean) @ precision * (points - mean)).sum(axis=2)
    found = recentred(laplace_mixtures(1, 3), points, log_weights, np.ones((1, 256)))
    np.testing.assert_allclose(found.means[0, 0], mean, atol=0.15)
    np.testing.assert_allclose(found.covariances[0, 0], 1.1 * np.linalg.inv(precision), atol=0.1)
