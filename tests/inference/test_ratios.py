import math

import numpy as np
import pytest
from scipy.stats import chi2, kstest

import pkfilter as pk
from pkfilter.data.binding import Binding
from pkfilter.inference.nulls import boundary_weights, idle_parameters
from tests.inference import slopes


@pytest.mark.parametrize(("null", "share"), [({"beta": 1.1}, 1.0), ({"sigma": 0}, 0.5), ({"add_sd": 0}, 0.5)])
def test_statistic_and_null_law(null, share):
    y, fit = slopes.study()
    result = pk.test(fit, null)
    assert result.mcse <= 0.1
    assert result.statistic == pytest.approx(2 * (slopes.maximum(y)[0] - slopes.maximum(y, null)[0]), abs=0.4)
    assert result.pvalue == pytest.approx(share * chi2.sf(result.statistic, 1))


def test_an_estimate_on_the_null_is_no_evidence():
    fit = next(f for seed in range(20) if "sigma" in (f := slopes.study(20, seed, sigma=0.0)[1]).on_bound)
    result = pk.test(fit, {"sigma": 0})
    assert (result.statistic, result.pvalue) == (0, 1)


def test_two_bounds_are_weighted_by_the_expected_information():
    fit = slopes.study(400, sigma=0.0, omega_slope=0.0)[1]
    times = slopes.TIMES
    parts = [np.outer(times, times), np.minimum.outer(times, times), np.eye(4)]
    covariance = np.linalg.inv([[np.trace(a @ b) for a in parts] for b in parts])
    neither = math.acos(covariance[0, 1] / math.sqrt(covariance[0, 0] * covariance[1, 1])) / (2 * math.pi)
    method = pk.test(fit, {"omega_slope": 0, "sigma": 0}).method
    assert neither > 0.35
    assert float(method.split()[2]) == pytest.approx(neither, abs=0.04)


def test_independent_bounds_have_binomial_weights():
    assert boundary_weights(np.diag([1.0, 4.0, 9.0]), 1) == pytest.approx(np.array([1, 3, 3, 1]) / 8, abs=0.014)


def wandering():
    m = pk.Model()
    theta, sigma = m.parameter("theta", 0.3, lower=0), m.parameter("sigma", 0.3, lower=0)
    poor, usual = m.subgroups({"poor": 0.2, "usual": 0.8})
    eta_cl, eta_v = m.effects({"cl": 0.3, "v": 0.2}, law=pk.StudentT(df=m.parameter("df", 5)))
    amount = m.state("amount")
    wander = m.state("wander", initial=pk.Normal(0, sd=sigma / pk.sqrt(2 * theta)))
    cl = m.parameter("cl", 4) * (m.parameter("ratio", 0.5) * poor + usual) * pk.exp(wander + eta_cl)
    m.sde(amount, drift=-cl * amount)
    m.sde(wander, drift=-theta * wander, diffusion=sigma)
    m.observe("conc", pk.Normal(amount * pk.exp(eta_v), sd=m.parameter("sd", 0.1, lower=0)))
    return m


@pytest.mark.parametrize(
    ("null", "dropped"),
    [
        ({"sigma": 0}, {"theta"}),
        ({"sigma": 0.1}, set()),
        ({"ratio": 1}, {"share_poor", "share_usual"}),
        ({"share_poor": 0}, {"ratio"}),
        ({"omega_v": 0}, {"corr_cl_v"}),
        ({"omega_v": 0, "omega_cl": 0}, {"corr_cl_v", "df"}),
        ({"df": math.inf}, set()),
    ],
)
def test_parameters_that_drop_out(null, dropped):
    table = pk.read_data(slopes.frame([[np.nan, 1.0]], [0.0, 1.0]).assign(AMT=[100, 0]))
    assert set(idle_parameters(Binding(wandering().spec, table), null)) == dropped


def test_a_variance_with_a_correlation_has_a_mixture_law():
    result = pk.test(slopes.dosed_fit(slopes.oral(corr=0.3), subjects=12), {"omega_v": 0})
    assert result.method == "boundary mixture 0.5 χ²(1) + 0.5 χ²(2)"


def test_a_mixture_takes_the_bootstrap():
    generator = np.random.default_rng(1)
    y = generator.normal(5.0 * (generator.random(60) < 0.3))
    fit = pk.fit(slopes.two_groups(), slopes.frame(y[:, None], [1.0]), seed=1)
    result = pk.test(fit, {"shift": 0}, replicates=19, workers=1)
    assert (result.dropped, result.pvalue) == (("share_high", "share_low"), 1 / 20)
    assert np.isfinite(result.replicates).all()
    assert result.replicates.max() > 0.5
    with pytest.raises(pk.PkfilterError, match="drop out"):
        pk.test(fit, {"shift": 0}, method="asymptotic")


def test_the_bootstrap_finds_the_chi_square_law_where_that_holds():
    fit = slopes.study()[1]
    null = {"beta": fit.params["beta"] + 0.5 * fit.se["beta"]}
    result = pk.test(fit, null, method="bootstrap", replicates=30, workers=1)
    assert (
        kstest(result.replicates[result.replicates > 0.5], lambda x: 1 - chi2.sf(x, 1) / chi2.sf(0.5, 1)).pvalue > 0.01
    )
    assert result.pvalue == pytest.approx(chi2.sf(result.statistic, 1), abs=4 * result.pvalue_mcse)
    early = pk.test(fit, null, method="bootstrap", workers=1)
    assert (early.replicates >= early.statistic).sum() == 10
    assert list(early.replicates) == list(result.replicates[: len(early.replicates)])


@pytest.mark.parametrize(("null", "message"), [({}, "null maps"), ({"x": 0}, "no parameter"), ({"sigma": -1}, "least")])
def test_bad_nulls_name_their_cause(null, message):
    with pytest.raises(pk.PkfilterError, match=message):
        pk.test(slopes.study()[1], null)


def test_a_difference_is_precise_in_a_large_study():
    y, full = slopes.study(1500)
    shuffled = slopes.frame(y).sort_values(["ID", "TIME"], ascending=[False, True])
    ode = pk.fit(slopes.model(), shuffled, fixed={"sigma": 0}, seed=2)
    table = pk.compare(ode, full, names=["ode", "sde"])
    exact = slopes.law(ode.params).logpdf(y).sum() - slopes.law(full.params).logpdf(y).sum()
    assert list(table.index) == ["sde", "ode"]
    assert table.loc["ode", "delta_mcse"] <= 0.1
    assert table.loc["ode", "delta_loglik"] == pytest.approx(exact, abs=0.4)
    assert table.loc["ode", "delta_bic"] == pytest.approx(-2 * exact - math.log(1500), abs=0.8)


def test_compare_refuses_other_data():
    y, fit = slopes.study()
    with pytest.raises(pk.DataError, match="160 and 80 observations"):
        pk.compare(fit, slopes.study(20)[1])
    changed = slopes.frame(y)
    changed.loc[9, "DV"] += 0.01
    with pytest.raises(pk.DataError, match="subject 3 at time 2"):
        pk.compare(fit, pk.fit(fit, changed, seed=1))
