"""`particles` runs on a subject, and its answers agree with closed forms and with `pk.loglik`."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pkfilter as pk

particles = pytest.importorskip("particles")


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(1)  # noqa: NPY002 (particles draws from the global generator)


def random_walk():
    m = pk.Model()
    z = m.state("z")
    slope = m.parameter("beta", 1.0) + m.effect("slope", sd=0.5)
    m.sde(z, drift=slope, diffusion=m.parameter("sigma", 0.6, lower=0))
    m.observe("y", pk.Normal(z, sd=m.parameter("add_sd", 0.5, lower=0)))
    return m


TIMES, VALUES = np.array([0.5, 1, 2, 3.5, 4]), np.array([0.9, 0.6, 2.9, 3.1, 5.0])
WALK = pd.DataFrame({"ID": "A", "TIME": TIMES, "DV": VALUES})
NOISE = 0.25 * np.eye(len(TIMES))


def run(model, n=1000, **options):
    smc = particles.SMC(fk=model.bootstrap(), N=n, **options)
    smc.run()
    return smc


def assert_agrees(model, expected, error=0.0, runs=8, **options):
    found = np.array([run(model, **options).logLt for _ in range(runs)])
    spread = np.hypot(found.std(ddof=1) / np.sqrt(runs), error)
    assert spread < 0.15
    assert np.log(np.mean(np.exp(found - expected))) == pytest.approx(0, abs=5 * spread + 1e-9)
    return found.std(ddof=1)


def test_the_likelihood_is_the_closed_form_and_sqmc_is_more_precise():
    covariance = 0.25 * np.outer(TIMES, TIMES) + 0.36 * np.minimum.outer(TIMES, TIMES) + NOISE
    exact, model = (
        stats.multivariate_normal(TIMES, covariance).logpdf(VALUES),
        pk.to_particles(random_walk(), WALK, "A"),
    )
    assert assert_agrees(model, exact, qmc=True, n=1024) < assert_agrees(model, exact, n=1024)


def test_backward_sampling_gives_the_gaussian_smoother():
    model = pk.to_particles(random_walk(), WALK, "A", given={"eta_slope": 0.2})
    assert model.names == ["z"]
    prior = 0.36 * np.minimum.outer(TIMES, TIMES)
    gain = prior @ np.linalg.inv(prior + NOISE)
    mean, sd = 1.2 * TIMES + gain @ (VALUES - 1.2 * TIMES), np.sqrt(np.diag(prior - gain @ prior))
    paths = np.array(run(model, 4000, store_history=True).hist.backward_sampling_mcmc(4000, nsteps=3))
    error = 4 / np.sqrt(500)  # weights leave at least 500 independent draws
    assert np.abs((paths.mean(axis=1) - mean) / sd).max() < error
    assert np.abs(paths.std(axis=1) / sd - 1).max() < error
    assert model.PX(2, np.array([1.0])).logpdf(2.5) == pytest.approx(stats.norm(2.2, 0.6).logpdf(2.5))


def test_pmmh_finds_the_posterior_mean():
    from particles import distributions, mcmc

    model = pk.to_particles(random_walk(), WALK, "A", given={"eta_slope": 0})
    prior = distributions.StructDist({"beta": distributions.Normal(scale=3)})
    chain = mcmc.PMMH(ssm_cls=type(model), prior=prior, data=model.data, Nx=100, niter=400, rw_cov=0.4 * np.eye(1))
    chain.run()
    weights = np.linalg.solve(0.36 * np.minimum.outer(TIMES, TIMES) + NOISE, TIMES)
    precision = weights @ TIMES + 1 / 9
    error = np.sqrt(1 / precision / 25)  # about one independent draw in 12
    assert chain.chain.theta["beta"][100:].mean() == pytest.approx(weights @ VALUES / precision, abs=4 * error)


def everything():
    m = pk.Model()
    poor, _ = m.subgroups({"poor": 0.4, "usual": 0.6})
    cl = m.lognormal("cl", 4, sd=0.3, law=pk.StudentT(df=5)) * (1 - 0.4 * poor) * pk.exp(m.effect("cl", 0.2, per="OCC"))
    gut, central = m.state("gut"), m.state("central", initial=pk.LogNormal(20, sd=0.3))
    m.dosing(gut, lag=m.lognormal("lag", 1.5, sd=0.2))
    m.sde(gut, drift=-gut)
    m.sde(central, drift=gut - cl / 30 * central, diffusion=m.parameter("sigma", 0.2, lower=0) * central)
    m.observe("conc", pk.LogNormal(central / 30, sd=0.25))
    return m


EVENTS = pd.DataFrame(
    [
        (0, None, 100, 0, 0, 0, 0, 1),
        (1, 0.6, 0, 0, 0, 0, 0, 1),  # the lagged dose is still pending
        (3, 2.4, 0, 0, 0, 0, 0, 1),
        (3, 2.9, 0, 0, 0, 0, 0, 1),
        (4, None, 100, 25, 0, 0, 0, 2),
        (7, 3.0, 0, 0, 0, 0, 0, 2),  # during the infusion
        (8, None, 50, 0, 2, 12, 0, 2),
        (12, 6.0, 0, 0, 0, 0, 0, 2),
        (30, 1.0, 0, 0, 0, 0, 1, 2),
    ],
    columns=["TIME", "DV", "AMT", "RATE", "SS", "II", "CENS", "OCC"],
).assign(ID=7)


@pytest.mark.parametrize("options", [{}, {"scheme": "euler", "dt": 0.5}])
def test_a_model_with_every_feature_agrees_with_loglik(options):
    expected = pk.loglik(everything(), EVENTS, seed=1, mcse=0.02, **options)
    assert_agrees(pk.to_particles(everything(), EVENTS, 7, **options), expected.value, expected.mcse, n=2000)


def test_smoothers_and_sqmc_run_without_a_transition_density():
    model = pk.to_particles(everything(), EVENTS, 7)
    smc = run(model, 128, qmc=True, store_history=True)
    paths = smc.hist.backward_sampling_ON2(3)
    first, last = model.frame(0, paths[0]), model.frame(len(paths) - 1, paths[-1])
    assert first["eta_lag"].tolist() == last["eta_lag"].tolist()
    assert first["IPRED"].tolist() == pytest.approx((first["central"] / 30).tolist())
    assert np.isfinite(model.simulate(len(paths))[1]).all()


def test_with_nothing_random_the_likelihood_is_exact():
    data = pk.datasets.theophylline()
    model = pk.compartment_model(1, "first_order", effects=())
    expected = pk.loglik(model, data).subjects.loc[3, "loglik"]
    assert run(pk.to_particles(model, data, 3), 2).logLt == pytest.approx(expected)


def test_an_unknown_subject_is_refused():
    with pytest.raises(pk.DataError, match="no subject 'B'"):
        pk.to_particles(random_walk(), WALK, "B")
