import numpy as np
import pytest
from scipy import stats

import pkfilter as pk


def innovations(covariance, centred):
    return np.linalg.solve(np.linalg.cholesky(covariance), centred.T).T.ravel()


def quantile_error(z, draws):
    """The standard error of a normal score that is a rank among independent draws."""
    return np.sqrt(stats.norm.cdf(z) * stats.norm.sf(z) / draws) / stats.norm.pdf(z)


def assert_standard_normal(result):
    assert result.faults == []
    assert stats.kstest(result.table["residual"], "norm").pvalue > 1e-3


@pytest.mark.parametrize("sd", [0.3, 0.0])
def test_one_step_residuals_are_the_gaussian_innovations(gaussian, sd):
    exact = innovations(gaussian.covariance + (sd**2 - gaussian.sd**2) * np.eye(5), gaussian.centred)
    error = pk.residuals(gaussian.model, gaussian.data, {"sd": sd}, seed=1).table["residual"] - exact
    assert np.abs(error / quantile_error(exact, 1024)).max() < 4


def test_an_outlier_far_beyond_every_predictive_draw_keeps_its_size(gaussian):
    data, centred = gaussian.data.head(5).copy(), gaussian.centred[:1].copy()
    data.loc[3, "DV"] += 6
    centred[0, 3] += 6
    exact = innovations(gaussian.covariance, centred)
    assert exact[3] > 6
    np.testing.assert_allclose(pk.residuals(gaussian.model, data, seed=1).table["residual"], exact, rtol=0.03, atol=0.1)


def test_a_long_record_is_predicted_from_its_latest_observations(gaussian):
    times = np.arange(1.0, 31)
    data = pk.simulate(gaussian.model, pk.Design(times), seed=2)
    covariance = gaussian.omega**2 + gaussian.noise(times, times) + gaussian.sd**2 * np.eye(30)
    centred, exact = data["DV"].to_numpy() - 2, []
    for j in range(30):
        known = slice(max(j // 4 - 1, 0) * 4, j + 1)
        exact.append(innovations(covariance[known, known], centred[known])[-1])
    found = pk.residuals(gaussian.model, data, history=8, seed=1).table["residual"]
    assert np.sqrt(np.mean((found - exact) ** 2)) < 0.05  # 1.25 / √1024 at the median


def test_a_censored_value_gets_a_quantile_within_its_mass(gaussian):
    data = pk.Design([2.0], subjects=160).to_frame().assign(DV=1.5, MDV=0, CENS=np.tile([1, -1], 80))
    limit = stats.norm.cdf(1.5, 2, np.sqrt(gaussian.covariance[2, 2]))
    for check in (pk.residuals, pk.npde):
        for side, (low, high) in {1: (0, limit), -1: (limit, 1)}.items():
            found = check(gaussian.model, data[data["CENS"] == side], seed=1).table["residual"]
            assert stats.kstest(stats.norm.cdf(found), stats.uniform(low, high - low).cdf).pvalue > 1e-3


def test_npde_are_the_gaussian_innovations(gaussian):
    found = pk.npde(gaussian.model, gaussian.data, replicates=10_000, seed=1).table
    sds, exact = np.diag(gaussian.covariance) ** 0.5, innovations(gaussian.covariance, gaussian.centred)
    marginal = quantile_error(gaussian.centred / sds, 10_000)
    assert np.abs((found["npd"] - (gaussian.centred / sds).ravel()) / marginal.ravel()).max() < 4
    # Decorrelation carries on the errors of the marginal ranks, and the final ranks add their own.
    whitening = np.linalg.inv(np.linalg.cholesky(gaussian.covariance)) * sds
    se = np.sqrt((marginal**2 @ whitening.T**2).ravel() + quantile_error(exact, 10_000) ** 2)
    assert np.abs((found["residual"] - exact) / se).max() < 4


@pytest.mark.parametrize("check", [pk.residuals, pk.npde])
def test_residuals_are_standard_normal_under_the_whole_hierarchy(tangled, check):
    result = check(tangled.model, tangled.data, seed=1)
    assert len(result.table) == 39 * 7
    assert result.table["CENS"].sum() > 20
    assert_standard_normal(result)
    assert len(result.plot().axes) == 6
    assert "events" in result._repr_html_()


def test_npde_checks_allow_for_noise_whose_size_differs_by_subject():
    m = pk.Model()
    m.observe("y", pk.Normal(0, sd=m.lognormal("sd", 1, sd=0.4)))
    data = pk.simulate(m, pk.Design(np.arange(300.0)), given={"eta_sd": 0.6}, seed=1)
    result = pk.npde(m, data, replicates=400, seed=1)
    assert result.checks.loc["y", "sd"] > 1.2  # five standard errors for independent residuals
    assert result.faults == []


def test_a_law_with_no_distribution_function():
    m = pk.Model()
    centre = m.parameter("centre", 1) + m.effect("centre", 0.5)
    m.observe("y", pk.Custom(lambda y: -abs(y - centre) / 0.3 - np.log(0.6), centre))
    data = pk.simulate(m, pk.Design([1], subjects=10), seed=1)
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    exact = stats.laplace.cdf(data["DV"].to_numpy()[:, None], 1 + 0.5 * nodes, 0.3) @ weights / weights.sum()
    found = stats.norm.cdf(pk.residuals(m, data, seed=1).table["residual"])
    np.testing.assert_allclose(found, exact, atol=4 * 0.5 / 32)


def test_two_compartments_fitted_with_one_show_the_fault():
    start = {"cl": 4, "v": 15, "q2": 12, "v2": 45, "log_sd": 0.08}
    truth = pk.compartment_model(2, error="lognormal", start=start)
    design = pk.Design([0.25, 0.5, 1, 2, 4, 8, 12, 24], pk.Dose(100), subjects=25)
    data = pk.simulate(truth, design, seed=1)
    assert_standard_normal(pk.residuals(truth, data, seed=1))
    fit = pk.fit(pk.compartment_model(1, noise="proportional", error="lognormal", data=data), data, seed=1)
    for check in (pk.residuals, pk.npde):
        assert check(fit).checks.loc["conc", "p_trend"] < 1e-6
        assert "structural model" in repr(check(fit, axis="dose"))
    assert pk.vpc(fit).table["outside"].mean() > 0.2
    # The noise does the work of the missing compartment: it drains the centre while the drug distributes.
    pushes = pk.system_noise(fit)
    assert "pushed down" in pushes.faults[0]


def test_the_seed_fixes_the_result_and_is_recorded(gaussian):
    first = pk.residuals(gaussian.model, gaussian.data, draws=64)
    assert first.table.equals(pk.residuals(gaussian.model, gaussian.data, draws=64, seed=first.seed).table)


def test_bad_input_is_refused(gaussian, bolus):
    for call in (
        lambda: pk.residuals(gaussian.model),
        lambda: pk.residuals(gaussian.model, pk.Design([1])),
        lambda: pk.residuals(gaussian.model, gaussian.data, axis="clock"),
        lambda: pk.npde(gaussian.model, gaussian.data, replicates=50),
        lambda: pk.npde(gaussian.model, gaussian.data, replicates=10**9),
    ):
        with pytest.raises(pk.PkfilterError):
            call()
    data = pk.simulate(bolus(), pk.Design([1, 2], pk.Dose(100)), seed=1)
    with pytest.raises(pk.ModelError, match="cannot produce the value -1"):
        pk.residuals(bolus(), data.assign(DV=[np.nan, 1, -1]), seed=1)
