"""Each law, through a model with no state, whose likelihood is the law itself."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pkfilter as pk


def laplace(centre):
    def cdf(y):
        return pk.where(y < centre, pk.exp((y - centre) / 2) / 2, 1 - pk.exp((centre - y) / 2) / 2)

    return pk.Custom(lambda y: -abs(y - centre) / 2 - np.log(4), centre, cdf=cdf)


def geometric_counts(p):
    return pk.Custom(
        lambda y: y * pk.log(1 - p) + pk.log(p), 1 / p - 1, (0, np.inf), True, lambda y: 1 - (1 - p) ** (y + 1)
    )


LAWS = {
    "normal": (lambda a: pk.Normal(a, sd=2), 3, stats.norm(3, 2)),
    "log-normal": (lambda a: pk.LogNormal(a, sd=0.5), 3, stats.lognorm(0.5, scale=3)),
    "student": (lambda a: pk.StudentT(a, sd=2, df=4), 3, stats.t(4, 3, 2 / np.sqrt(2))),
    "student at infinity": (lambda a: pk.StudentT(a, sd=2, df=np.inf), 3, stats.norm(3, 2)),
    "poisson": (pk.Poisson, 3.5, stats.poisson(3.5)),
    "bernoulli": (pk.Bernoulli, 0.3, stats.bernoulli(0.3)),
    "custom": (laplace, 3, stats.laplace(3, 2)),
    "custom counts": (geometric_counts, 0.2, stats.geom(0.2, loc=-1)),
}


def model(name):
    m = pk.Model()
    m.observe("y", LAWS[name][0](m.parameter("a", LAWS[name][1])))
    return m


def logliks(name, **columns):
    frame = pd.DataFrame(columns)
    return pk.loglik(model(name), frame.assign(ID=frame.index, TIME=1)).subjects.loglik.to_numpy()


@pytest.mark.parametrize("name", LAWS)
def test_densities(name):
    law = LAWS[name][2]
    y = law.ppf([1e-6, 0.3, 0.8, 1 - 1e-9])
    np.testing.assert_allclose(logliks(name, DV=y), law.logpmf(y) if hasattr(law, "pmf") else law.logpdf(y), rtol=1e-9)


@pytest.mark.parametrize("name", [name for name in LAWS if name != "bernoulli"])
def test_censoring_on_either_side_and_in_an_interval(name):
    law = LAWS[name][2]
    found = logliks(name, DV=[2.5, 6.5, 6.5, 2.5], CENS=[1, -1, 1, -1], LIMIT=[np.nan, np.nan, 2.5, 6.5])
    between = law.cdf(6.5) - law.cdf(2.5)
    np.testing.assert_allclose(found, np.log([law.cdf(2.5), law.sf(6.5), between, between]), rtol=1e-8)


@pytest.mark.parametrize("name", ["normal", "student at infinity", "student"])
def test_censoring_forty_sds_into_a_tail(name):
    found = logliks(name, DV=[3 - 80, 3 + 80, 3 + 80], CENS=[1, -1, -1], LIMIT=[np.nan, np.nan, 3 + 80.02])
    near, far = LAWS[name][2].logsf([83, 83.02]) if name == "student" else special.log_ndtr([-40, -40.01])
    np.testing.assert_allclose(found, [near, near, near + np.log(-np.expm1(far - near))], rtol=1e-7)


@pytest.mark.parametrize("name", LAWS)
def test_simulated_values_follow_the_law(name):
    law = LAWS[name][2]
    values = pk.simulate(model(name), pk.Design([1, 2], subjects=2000), seed=1).DV.to_numpy()
    points = law.ppf([0.05, 0.3, 0.6, 0.95])
    shares, expected = (values[:, None] <= points).mean(axis=0), law.cdf(points)
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / len(values))).all()


def test_a_custom_density_without_its_constant_is_refused_in_simulation():
    m = pk.Model()
    m.observe("y", pk.Custom(lambda y: -(y**2), 0))
    with pytest.raises(pk.ModelError, match=r"integrates to 1\.77"):
        pk.simulate(m, pk.Design([1]))
