import numpy as np
import pytest
from scipy import stats

import pkfilter as pk
from pkfilter.diagnostics.bins import bin_numbers


def test_bands_are_those_of_the_order_statistic(gaussian):
    data = gaussian.data[gaussian.data["ID"] <= 11]
    result = pk.vpc(gaussian.model, data, percentiles=[50], replicates=4000, seed=1)
    np.testing.assert_allclose(result.table["observed"], data.groupby("TIME")["DV"].median())
    for column, level in (("low", 0.025), ("median", 0.5), ("high", 0.975)):
        reached = stats.beta.cdf(stats.norm.cdf(result.table[column], 2, np.diag(gaussian.covariance) ** 0.5), 6, 6)
        np.testing.assert_allclose(reached, level, atol=4 * np.sqrt(level * (1 - level) / 4000))


def test_the_censored_share_is_binomial_though_only_the_data_know_the_limit(gaussian):
    data = pk.simulate(gaussian.model, pk.Design(gaussian.times, subjects=100, lloq=1.5), seed=1).drop(columns="LLOQ")
    result = pk.vpc(gaussian.model, data, replicates=2000, seed=1)
    shares = result.table[result.table["statistic"] == "below limit"]
    np.testing.assert_allclose(shares["observed"], data.groupby("TIME")["CENS"].mean())
    below = stats.norm.cdf(1.5, 2, np.diag(gaussian.covariance) ** 0.5)
    for column, level in (("low", 0.025), ("high", 0.975)):
        np.testing.assert_allclose(shares[column], stats.binom.ppf(level, 100, below) / 100, atol=0.0101)
    assert len(result.plot().axes) == 2


def test_correction_removes_the_dose_and_strata_separate_it(bolus):
    design = sum(pk.Design([1, 4], pk.Dose(dose), subjects=20) for dose in (10, 1000))
    data = pk.simulate(bolus(), design, seed=1)
    result = pk.vpc(bolus(), data, corrected=True, seed=1)
    samples = data[data["EVID"] == 0]
    np.testing.assert_allclose(result.points["value"], samples["DV"] * np.where(samples["ARM"] == 1, 50.5, 0.505))
    assert result.table["high"].max() < 3 * result.table.query("statistic == '50%'")["low"].min()
    medians = pk.vpc(bolus(), data, by="ARM", seed=1).table.query("statistic == '50%'").groupby("stratum")["median"]
    assert medians.first()["ARM = 2"] / medians.first()["ARM = 1"] == pytest.approx(100, rel=0.02)


def test_the_whole_hierarchy_passes_its_own_check(tangled):
    result = pk.vpc(tangled.model, tangled.data, axis="dose", by="OCC", corrected=True, replicates=200, seed=1)
    assert result.table["outside"].mean() < 0.15
    assert set(result.table["time"]) == {1, 5, 11, 2, 3, 4}
    assert result.plot(log=True).axes


def test_bins_keep_planned_times_whole():
    planned = np.repeat([0.25, 0.5, 1, 2, 4, 6, 9, 12, 24], 14)
    number = bin_numbers(planned * np.random.default_rng(1).normal(1, 0.005, len(planned)))
    np.testing.assert_array_equal(number, np.repeat(np.arange(9), 14))
    np.testing.assert_array_equal(bin_numbers(np.array([0.0, 1, 2, 4, 5]), [1, 2, 4]), [-1, 0, 1, 1, -1])


def test_the_variance_split_is_the_gaussian_one(gaussian):
    result = pk.variance_split(gaussian.model, pk.Design([7]), replicates=20_000, points=10, seed=1)
    table = result.table
    system = np.diag(gaussian.noise(table["TIME"], table["TIME"]))
    for part, exact in (("between", gaussian.omega**2), ("system", system), ("assay", gaussian.sd**2)):
        np.testing.assert_allclose(table[part] * table["total"], exact, rtol=4 * np.sqrt(3 / 20_000))
    ranked = pk.variance_split(gaussian.model, pk.Design([7]), scale="rank", replicates=20_000, points=10, seed=1)
    np.testing.assert_allclose(ranked.table["system"], table["system"], atol=0.01)  # normal scores of normal values
    assert len(result.plot().axes) == 2


def test_a_heavy_tail_is_split_on_ranks(tangled, bolus):
    result = pk.variance_split(tangled.model, tangled.data, replicates=500, points=10, seed=1)
    assert result.scale == "rank"
    assert "df = 5" in repr(result)
    with pytest.raises(pk.OptionError, match="may be infinite"):
        pk.variance_split(tangled.model, tangled.data, scale="linear")
    quiet = pk.variance_split(bolus(), pk.Design([4], pk.Dose(100)), scale="log", replicates=500, seed=1)
    assert (quiet.table["system"] == 0).all()


@pytest.mark.parametrize(
    "options", [{"bins": [2, 1]}, {"bins": 0}, {"bins": [50, 60]}, {"by": "SEX"}, {"level": 95}, {"percentiles": [0]}]
)
def test_bad_input_is_refused(gaussian, options):
    with pytest.raises(pk.PkfilterError):
        pk.vpc(gaussian.model, gaussian.data, **options)
