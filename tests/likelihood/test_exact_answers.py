"""The likelihood against closed forms and quadrature, with each filter."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import pkfilter as pk
from tests import cases, oracles
from tests.oracles import assert_close, effect_density, gaussian, integrate, ou_covariance, samples

FILTERS = pytest.mark.parametrize("filter", ["auto", "guided", "bootstrap"])
TIMES = [0.5, 1, 2, 4, 8]


def study(m, subjects=5, doses=(), times=TIMES, seed=1):
    return pk.simulate(m, pk.Design(times, doses, subjects), seed=seed)


def ou(initial=1, sigma=0.3, sd=0.2, rate=0.5):
    m = pk.Model()
    z = m.state("z", initial)
    m.sde(z, -m.lognormal("k", rate, sd=0.4) * z, m.parameter("sigma", sigma, lower=0))
    m.observe("y", pk.Normal(z, sd=m.parameter("sd", sd, lower=0)))
    return m


def ou_loglik(frame, start_sd=0.0, sigma=0.3, sd=0.2, rate=0.5):
    def given(eta, t, y):
        decay = np.exp(-rate * np.exp(eta) * t)
        noise = ou_covariance(t, rate * np.exp(eta), sigma) + start_sd**2 * np.outer(decay, decay)
        return gaussian(y, decay, noise + sd**2 * np.eye(len(t)))

    return sum(integrate(lambda eta, s=s: given(eta, *s), effect_density(0.4), 3, 201) for s in samples(frame))


@FILTERS
@pytest.mark.parametrize("start_sd", [0, 0.5])
def test_a_linear_model(filter, start_sd):
    m = ou(pk.Normal(1, sd=start_sd) if start_sd else 1)
    frame = study(m)
    result = pk.loglik(m, frame, filter=filter, seed=1)
    assert_close(result, ou_loglik(frame, start_sd))
    assert result.mcse <= 0.05
    assert ("Kalman" if filter == "auto" else filter) in result.method


@pytest.mark.parametrize("filter", ["auto", "guided"])
@pytest.mark.parametrize("settings", [{"rate": 300, "sigma": 8}, {"sd": 1e-3}, {"sigma": 1e-9}])
def test_stiff_noise_a_precise_assay_and_almost_no_noise(filter, settings):
    frame = study(ou(**settings))
    assert_close(pk.loglik(ou(**settings), frame, filter=filter, seed=1), ou_loglik(frame, **settings))


def test_no_noise_is_exact():
    frame = study(ou())
    result = pk.loglik(ou(), frame, {"sigma": 0}, filter="bootstrap", seed=1, mcse=0.005)
    assert "exact" in result.method
    assert_close(result, ou_loglik(frame, sigma=0))


@FILTERS
@pytest.mark.parametrize("df", [np.inf, 3])
def test_proportional_noise_with_an_outlying_subject(filter, df):
    m = cases.geometric(pk.StudentT(df=df))
    outlier = pk.simulate(m, pk.Design(TIMES, pk.Dose(100)), given={"eta_k": 2.2}, seed=1).assign(ID=9)
    frame = pd.concat([study(m, 3, pk.Dose(100)), outlier])
    assert_close(pk.loglik(m, frame, filter=filter, seed=1), oracles.geometric_loglik(frame, 100, df=df))


@pytest.mark.parametrize("filter", ["auto", "bootstrap"])
def test_root_noise_against_its_transition_density(filter):
    m = pk.Model()
    x = m.state("x", 2)
    m.sde(x, 0.8 * (1 - x), 0.7 * pk.sqrt(x))
    m.observe("y", pk.Normal(x, sd=0.2))
    frame, grid, exact = study(m, 3), np.linspace(0.005, 6, 600), 0.0
    for times, values in samples(frame):
        mass, points = np.ones(1), np.full(1, 2.0)
        for gap, y in zip(np.diff(times, prepend=0), values, strict=True):
            scale = 0.49 * -np.expm1(-0.8 * gap) / 3.2
            moves = stats.ncx2.pdf(grid[:, None], 3.2 / 0.49, points * np.exp(-0.8 * gap) / scale, scale=scale)
            mass, points = moves @ mass * (grid[1] - grid[0]) * stats.norm.pdf(y, grid, 0.2), grid
        exact += np.log(mass.sum())
    assert_close(pk.loglik(m, frame, filter=filter, seed=1), exact)


@FILTERS
def test_subgroups_occasions_correlation_and_two_endpoints_together(filter):
    m = pk.Model()
    fast, _ = m.subgroups({"fast": 0.3, "slow": 0.7})
    level, slope = m.effects({"level": 0.5, "slope": 0.3}, corr=0.5)
    z = m.state("z", level)
    m.sde(z, slope + 1.5 * fast, 0.3)
    m.observe("near", pk.Normal(z + m.effect("shift", 0.4, per="OCC"), sd=0.2))
    m.observe("far", pk.Normal(2 * z, sd=0.5))
    design = pk.Design([1, 2, 3], subjects=4).to_frame()
    design = pd.concat([design.assign(DVID="near"), design.assign(DVID="far")])
    frame = pk.simulate(m, design.assign(OCC=np.minimum(design.TIME, design.ID)), seed=1)
    exact = 0.0
    for _, rows in frame.groupby("ID"):
        t, near, occasion = rows.TIME.to_numpy(), (rows.DVID == "near").to_numpy(), rows.OCC.to_numpy()
        path = 0.25 + 0.075 * np.add.outer(t, t) + 0.09 * np.outer(t, t) + 0.09 * np.minimum.outer(t, t)
        covariance = np.outer(2 - near, 2 - near) * path + np.diag(np.where(near, 0.04, 0.25))
        covariance += 0.16 * np.outer(near, near) * np.equal.outer(occasion, occasion)
        groups = [gaussian(rows.DV.to_numpy(), (2 - near) * shift * t, covariance) for shift in (1.5, 0)]
        exact += special.logsumexp(groups, b=[0.3, 0.7])
    assert_close(pk.loglik(m, frame, filter=filter, seed=1), exact)


@FILTERS
def test_steady_state_with_a_random_lag_under_noise(filter):
    m = pk.Model()
    x = m.state("x")
    m.dosing(x, lag=m.lognormal("lag", 1.0, sd=0.5))
    m.sde(x, -0.1 * x, 2)
    m.observe("y", pk.Normal(x, sd=3))
    frame = study(m, 3, pk.Dose(20, every=12, steady_state=True, duration=2), [0.5, 2, 5, 11])

    def given(eta, t, y):
        since = np.maximum(t[:, None] - np.exp(eta) + 12 * np.arange(60), 0)
        mean = (100 * (np.exp(-0.1 * np.maximum(since - 2, 0)) - np.exp(-0.1 * since))).sum(axis=1)
        return gaussian(y, mean, 20 * np.exp(-0.1 * np.abs(np.subtract.outer(t, t))) + 9 * np.eye(4))

    exact = sum(integrate(lambda eta, s=s: given(eta, *s), effect_density(0.5), 3) for s in samples(frame))
    assert_close(pk.loglik(m, frame, filter=filter, seed=1), exact)


@FILTERS
def test_censored_rows_under_noise(filter):
    m = pk.Model()
    z = m.state("z", 1)
    m.sde(z, -0.5 * z, 0.4)
    m.observe("y", pk.Normal(z, sd=0.1))
    t = np.array([1.0, 2, 3])
    law = ou_covariance(t, 0.5, 0.4) + 0.01 * np.eye(3), np.exp(-0.5 * t)
    gain = law[0][1:, 0] / law[0][0, 0]
    later = stats.multivariate_normal(
        law[1][1:] + gain * (0.9 - law[1][0]), law[0][1:, 1:] - np.outer(gain, law[0][0, 1:])
    )
    exact = stats.norm.logpdf(0.9, law[1][0], law[0][0, 0] ** 0.5) + np.log(later.cdf([0, 0]))
    frame = pd.DataFrame({"ID": 1, "TIME": t, "DV": [0.9, 0, 0], "CENS": [0, 1, 1]})
    assert_close(pk.loglik(m, frame, filter=filter, seed=1, mcse=0.01), exact)


@pytest.mark.parametrize(
    ("law", "log_density", "y"),
    [
        (lambda z: pk.Poisson(pk.exp(z)), lambda y, z: stats.poisson.logpmf(y, np.exp(z)), 9),
        (lambda z: pk.Bernoulli(pk.expit(3 * z)), lambda y, z: np.log(special.expit(-3 * z)), 0),
        (lambda z: pk.StudentT(z, sd=0.1, df=3), lambda y, z: stats.t.logpdf(y, 3, z, 0.1 / 3**0.5), 4.5),
        (
            lambda z: pk.Custom(lambda y: pk.log(5) - 10 * abs(y - z), z),
            lambda y, z: stats.laplace.logpdf(y, z, 0.1),
            1.7,
        ),
    ],
)
@pytest.mark.parametrize("filter", ["auto", "bootstrap"])
def test_other_laws_under_noise(filter, law, log_density, y):
    m = pk.Model()
    z = m.state("z", 1)
    m.sde(z, m.effect("slope", 0.6), 0.4)
    m.observe("y", law(z))
    exact = integrate(lambda eta: log_density(y, 1 + eta), effect_density(0.52**0.5), 6, 3001)
    assert_close(pk.loglik(m, cases.events({"TIME": 1, "DV": y}), filter=filter, seed=1, mcse=0.01), exact)


def test_an_outlier_whose_posterior_has_two_modes():
    """The value is either assay error on an ordinary subject, or true of an extreme one."""
    m = pk.Model()
    m.observe("y", pk.Normal(m.effect("a", 1, pk.StudentT(df=3)), sd=2))
    exact = integrate(lambda eta: stats.norm.logpdf(9, eta, 2), effect_density(1, 3), 40, 4001)
    assert_close(pk.loglik(m, cases.events({"TIME": 1, "DV": 9}), seed=1, mcse=0.003), exact)


def test_absorption_and_elimination_can_swap():
    m = pk.Model()
    ka, k, v = m.lognormal("ka", 0.5, sd=0.7), m.lognormal("k", 0.3, sd=0.7), m.lognormal("v", 1, sd=0.7)
    gut, central = m.state("gut"), m.state("central")
    m.sde(gut, -ka * gut)
    m.sde(central, ka * gut - k * central)
    m.observe("y", pk.LogNormal(central / v, sd=0.02))
    t = np.array([0.5, 1, 2, 4, 8, 16])
    frame = pk.simulate(m, pk.Design(t, pk.Dose(1)), given={"eta_ka": 0.3, "eta_k": -0.3, "eta_v": 0.5}, seed=1)
    ((_, y),) = samples(frame)
    a, b = (g[..., None] for g in np.meshgrid(np.linspace(-2, 2, 801), np.linspace(-2, 2, 801)))
    fast, slow = 0.5 * np.exp(a), 0.3 * np.exp(b)
    residual = np.log(y * (fast - slow) / (fast * (np.exp(-slow * t) - np.exp(-fast * t))))
    terms = stats.multivariate_normal(cov=0.49 + 0.0004 * np.eye(6)).logpdf(residual) + effect_density(0.7)(
        np.dstack([a, b])
    ).sum(axis=2)
    exact = special.logsumexp(terms) + 2 * np.log(0.005) - np.log(y).sum()
    assert_close(pk.loglik(m, frame, seed=1, mcse=0.01), exact)


@pytest.mark.parametrize("filter", ["auto", "bootstrap"])
def test_a_long_record(filter):
    m = cases.geometric(omega=0, sigma=0.05, log_sd=0.1)
    frame = pk.simulate(m, pk.Design(np.arange(1, 1001) / 10, pk.Dose(100)), seed=1)
    result = pk.loglik(m, frame, filter=filter, seed=1, mcse=0.1)
    assert_close(result, oracles.geometric_loglik(frame, 100, omega=0, sigma=0.05))


def test_euler_steps_give_the_likelihood_of_eulers_chain():
    m = pk.Model()
    z = m.state("z", 4)
    m.sde(z, -z, 1)
    m.observe("y", pk.Normal(z, sd=0.5))
    result = pk.loglik(
        m, cases.events({"TIME": 1, "DV": 2}), filter="bootstrap", scheme="euler", dt=0.5, seed=1, mcse=0.005
    )
    assert_close(result, stats.norm.logpdf(2, 1, (0.625 + 0.25) ** 0.5))


def test_splitting_has_order_two():
    m = pk.Model()
    z = m.state("z", 1)
    m.sde(z, -z, 1)
    m.observe("y", pk.Normal(z, sd=0.3))
    frame = cases.events({"TIME": 2, "DV": 2})
    errors = [
        pk.loglik(m, frame, filter="guided", dt=dt, draws=2**22, seed=1).value - pk.loglik(m, frame).value
        for dt in (0.4, 0.2, 0.1)
    ]
    for coarse, fine in itertools.pairwise(errors):
        assert coarse / fine == pytest.approx(4, rel=0.1)


def test_laplace_is_laplace():
    m = pk.Model()
    m.observe("y", pk.Poisson(m.lognormal("rate", 2, sd=0.8)))

    def joint(eta):
        return stats.poisson.logpmf(7, 2 * np.exp(eta)) + stats.norm.logpdf(eta, 0, 0.8)

    mode = optimize.minimize_scalar(lambda eta: -joint(eta)).x
    exact = joint(mode) + 0.5 * np.log(2 * np.pi / (2 * np.exp(mode) + 1 / 0.64))
    result = pk.loglik(m, cases.events({"TIME": 1, "DV": 7}), effects="laplace")
    assert (result.value, result.mcse) == (pytest.approx(exact, abs=1e-5), 0)
