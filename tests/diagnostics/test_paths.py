import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pkfilter as pk
from pkfilter.data.binding import Binding
from pkfilter.diagnostics.rows import refined, time_after_dose


def test_effects_and_shrinkage_are_the_gaussian_ones(gaussian):
    gain = gaussian.omega**2 * np.linalg.solve(gaussian.covariance, np.ones(5))
    means, sd = gaussian.centred @ gain, gaussian.omega * np.sqrt(1 - gain.sum())
    result = pk.individual_effects(gaussian.model, gaussian.data, seed=1)
    np.testing.assert_allclose(result.table["eta_level"], means, atol=4 * sd / 32)
    np.testing.assert_allclose(result.table["eta_level_sd"], sd, rtol=4 / np.sqrt(2048))
    exact = 1 - np.sqrt(np.mean(means**2)) / gaussian.omega
    assert result.shrinkage.loc["eta_level", "shrinkage"] == pytest.approx(exact, abs=0.01)


def test_the_smoothed_band_is_the_gaussian_one(gaussian):
    result = pk.smooth(gaussian.model, gaussian.data, subjects=[3], points=30, draws=4096, seed=1)
    path = result.table[result.table["quantity"] == "y"]
    times = path["TIME"].to_numpy()
    cross = gaussian.omega**2 + gaussian.noise(times, gaussian.times)
    gain = np.linalg.solve(gaussian.covariance, cross.T).T
    mean = 2 + gain @ gaussian.centred[2]
    sd = np.sqrt(gaussian.omega**2 + np.diag(gaussian.noise(times, times)) - (gain * cross).sum(axis=1))
    assert len(times) >= 30
    for column, level in (("low", 0.05), ("median", 0.5), ("high", 0.95)):
        z = stats.norm.ppf(level)
        se = np.sqrt(level * (1 - level) / result.ess.iloc[0]) / stats.norm.pdf(z)
        assert np.abs((path[column] - mean) / sd - z).max() < 4 * se
    np.testing.assert_array_equal(result.observations["IPRED"], path["median"][np.isin(times, gaussian.times)])


def test_the_push_is_the_conditional_mean_of_the_noise(gaussian):
    result = pk.system_noise(gaussian.model, gaussian.data, points=20, draws=1024, seed=1)
    times = result.paths["time"][result.paths["ID"] == 1]
    exact = gaussian.centred @ np.linalg.solve(gaussian.covariance, gaussian.noise(gaussian.times, times))
    np.testing.assert_allclose(result.paths["push"], exact.ravel(), atol=4 * 0.6 / 32)
    assert result.faults == []


def test_the_whole_hierarchy(tangled):
    data = tangled.data[tangled.data["ID"] <= 10]
    smoothed = pk.smooth(tangled.model, data, points=20, draws=8192, seed=1)
    bands = smoothed.table[smoothed.table["quantity"] == "central"].drop_duplicates(["ID", "TIME"])
    truth = data[data["EVID"] == 0].merge(bands, on=["ID", "TIME"])
    assert 0.75 < truth["central"].between(truth["low"], truth["high"]).mean() <= 1
    widths = np.log(truth["high"] / truth["low"]).groupby(truth["ID"]).mean()
    # The subject with no observations has the widest band, but for those whose values may be anything below the limit.
    assert widths[data.groupby("ID")["CENS"].sum() < 3].idxmax() == 2
    assert len(smoothed.plot("events", log=True).axes) == 10

    effects = pk.individual_effects(tangled.model, data, seed=1)
    assert effects.columns["eta_cl_OCC"] == ["eta_cl_OCC_1", "eta_cl_OCC_2"]
    assert "Student-t, df = 5" in repr(effects)
    assert "mean of cl is infinite" in repr(effects)
    assert len(effects.plot().axes) == 4

    pushes = pk.system_noise(tangled.model, data, axis="dose", points=20, draws=128, seed=1)
    assert pushes.average == "median"
    assert pushes.faults == []
    assert pushes.plot().axes[0].get_xlabel() == "time after dose"


def test_a_fine_grid_leaves_the_path_as_it_was():
    m = pk.Model()
    central = m.state("central")
    m.sde(central, drift=-0.002 * m.covariate("WT") * m.covariate("CRCL", carry="forward") * central)
    m.observe("conc", pk.Normal(central, sd=m.parameter("sd", 1)))
    frame = pd.DataFrame(
        [
            (0, 1, 100, 40, 8, 2, 60, 1.0),
            (8, 0, 0, 0, 0, 0, 70, 2.0),
            (20, 0, 0, 0, 0, 0, 80, 0.5),
            (0, 4, 50, 0, 0, 0, 90, 1.0),
            (3, 0, 0, 0, 0, 0, 50, 3.0),
        ],
        columns=["TIME", "EVID", "AMT", "RATE", "II", "ADDL", "WT", "CRCL"],
    ).assign(ID=1)
    binding = Binding(m.spec, pk.read_data(frame))
    fine = refined(binding, 50)
    assert len(fine) > 50
    assert {2.5, 10.5, 16, 18.5} <= set(fine.time)
    np.testing.assert_allclose(pk.predict(m, fine)["PRED"], pk.predict(m, frame)["PRED"], rtol=1e-9)
    np.testing.assert_array_equal(time_after_dose(binding), [0, 8, 4, 0, 3])


def test_bad_input_is_refused(gaussian):
    with pytest.raises(pk.DataError, match="no subject 99"):
        pk.smooth(gaussian.model, gaussian.data, subjects=[1, 99])
    with pytest.raises(pk.ModelError, match="no system noise"):
        pk.system_noise(gaussian.model, gaussian.data, {"sigma": 0})
    with pytest.raises(pk.OptionError, match="quantity is one of y, x"):
        pk.smooth(gaussian.model, gaussian.data, subjects=1, draws=64).plot("z")
