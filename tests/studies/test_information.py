import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pkfilter as pk
from pkfilter.studies.expected import inverse_of
from pkfilter.studies.scores import Scorer, Scores
from tests.studies.cases import errors_of, level, random_slope, slope_information

TIMES = [1, 2, 4, 8]
DESIGN = pk.Design(TIMES, subjects=50)


def assert_agrees(result, expected):
    assert (np.abs(result.se - expected) < 4 * result.mcse).all(), (result, expected)


@pytest.fixture(scope="module")
def result():
    return pk.information(random_slope(), DESIGN, seed=1)


def test_matches_the_closed_form(result):
    exact = 50 * slope_information(TIMES)
    assert_agrees(result, errors_of(exact))
    np.testing.assert_allclose(result.se, errors_of(exact), rtol=0.05)
    np.testing.assert_allclose(errors_of(result.matrix), result.se, rtol=1e-6)
    assert list(result.matrix.index) == ["beta", "omega_slope", "sigma", "add_sd"]
    assert result.unidentified == ()


def test_particle_scores_match_the_closed_form():
    result = pk.information(random_slope(), DESIGN, seed=2, filter="guided", simulations=4000)
    assert_agrees(result, errors_of(50 * slope_information(TIMES)))


def test_the_monte_carlo_error_is_the_spread_over_seeds():
    runs = [pk.information(level(), pk.Design([1, 2], subjects=10), seed=seed, simulations=1000) for seed in range(30)]
    exact = np.array([2 / np.sqrt(20), 2 / np.sqrt(40)])
    squares = (np.array([(run.se - exact) / run.mcse for run in runs]) ** 2).sum(axis=0)
    assert (np.abs(stats.chi2(30).cdf(squares) - 0.5) < 0.4995).all()


@pytest.mark.parametrize("filter", ["auto", "guided"])
def test_one_sample_cannot_tell_the_variances_apart(filter):
    result = pk.information(random_slope(), pk.Design([4], subjects=50), seed=1, filter=filter, simulations=2000)
    assert result.unidentified == ("omega_slope", "sigma", "add_sd")
    assert np.isinf(result.se[list(result.unidentified)]).all()
    assert abs(result.se["beta"] - (50 * slope_information([4])[0, 0]) ** -0.5) < 4 * result.mcse["beta"]
    assert np.isinf(result.directions.index.to_numpy()).sum() == 2
    assert "cannot tell" in str(result)


def test_noisy_scores_do_not_inflate_the_information():
    scorer = Scorer(random_slope(), {"add_sd": 0.3}, None, {"seed": 1, "filter": "bootstrap", "particles": 16})
    scores = scorer.scores(scorer.simulated(pk.Design([1], subjects=50), 500, "test")[0], "test")
    scales = np.sqrt(np.diag(scores.matrix))
    flat = np.linalg.eigh(scores.matrix / np.outer(scales, scales))[1][:, :2] / scales[:, None]
    own = ((scores.first @ flat) ** 2).mean(axis=0)
    assert (np.abs(scores.along(flat).mean(axis=0)) < 4 * scores.noise(flat)).all()
    assert (own > 8 * scores.noise(flat)).all()


def test_bioavailability_is_confounded_with_clearance_and_volume():
    m = pk.Model()
    central, v = m.state("central"), m.lognormal("v", 30, sd=0.2)
    m.dosing(central, bioavailability=m.parameter("f", 0.8, lower=0))
    m.sde(central, drift=-m.parameter("cl", 3, lower=0) / v * central, diffusion=0.05 * central)
    m.observe("conc", pk.LogNormal(central / v, sd=m.parameter("log_sd", 0.1, lower=0)))
    result = pk.information(m, pk.Design([1, 4, 12], pk.Dose(100), subjects=30), seed=1, simulations=1000)
    assert result.confounded == (("v", "f", "cl"),)


def test_one_wild_estimate_does_not_hide_a_parameter():
    score, *errors = np.random.default_rng(1).standard_normal((3, 4000, 2))
    first, second = (score + 0.3 * error for error in errors)
    first[0] += 100
    assert inverse_of(Scores(first, second, 0, 0)).blind.size == 0


def test_no_system_noise_gives_the_smallest_that_would_be_detected():
    result = pk.information(random_slope(), DESIGN, {"sigma": 0}, seed=1, simulations=8000)
    errors = errors_of(50 * slope_information(TIMES, sigma=0, in_variances=True))
    assert (result.on_bound, result.unidentified) == (("sigma",), ())
    assert result.se["sigma"] == np.inf and not result.matrix["sigma"].any()
    assert abs(result.se["add_sd"] - errors[3] / 0.2) < 4 * result.mcse["add_sd"]
    # The variance's score has a kurtosis of at most 15, and `detectable` is the fourth root of its information.
    wanted = np.sqrt(stats.norm.ppf([0.95, 0.8]).sum() * errors[2])
    assert result.detectable["sigma"] == pytest.approx(wanted, rel=np.sqrt(14 / 8000))


def test_arms_add_up_and_fixed_parameters_are_known():
    design = pk.Design([1, 8], subjects=30) + pk.Design([2, 3, 4], subjects=10)
    result = pk.information(random_slope(), design, fixed={"add_sd": 0.2}, seed=1, simulations=6000)
    exact = 30 * slope_information([1, 8], add_sd=0.2) + 10 * slope_information([2, 3, 4], add_sd=0.2)
    assert_agrees(result, errors_of(exact[:3, :3]))


def test_windows_are_averaged_over_even_for_one_subject():
    result = pk.information(random_slope(), pk.Design([(0.1, 3), 4, 8]), seed=1, simulations=6000)
    exact = np.mean([slope_information([t, 4, 8]) for t in 0.1 + 2.9 * (np.arange(200) + 0.5) / 200], axis=0)
    assert_agrees(result, errors_of(exact))


def test_a_large_table_is_sampled_and_its_unobserved_subjects_add_nothing():
    frame = pd.DataFrame({"ID": np.arange(20_000), "TIME": 1.0, "DV": [1.0, np.nan] * 10_000})
    result = pk.information(level(), frame, seed=1, simulations=4000)
    assert result.simulations == 4000
    assert_agrees(result, [2 / np.sqrt(10_000), 2 / np.sqrt(20_000)])


def test_a_quantification_limit_costs_what_the_censored_normal_says():
    result = pk.information(level(), pk.Design([1], subjects=100, lloq=3), fixed={"sd": 2}, seed=1, simulations=4000)
    assert_agrees(result, (100 * (0.5 + 1 / np.pi) / 4) ** -0.5)


def test_counts_in_well_separated_subgroups():
    m = pk.Model()
    low, high = m.subgroups({"low": 0.3, "high": 0.7})
    z = m.state("z", initial=low * m.parameter("few", 2, lower=0) + high * m.parameter("many", 60, lower=0))
    m.sde(z, drift=0)
    m.observe("count", pk.Poisson(z))
    result = pk.information(m, pk.Design([1, 2], subjects=100), seed=1, simulations=4000)
    assert_agrees(result, np.sqrt([0.21 / 100, 0.21 / 100, 2 / 60, 60 / 140]))


def test_subjects_needed_and_weak_directions(result):
    needed = result.subjects_needed(0.1)
    assert (result.table["rse"] * np.sqrt(50 / needed) <= 0.1).all()
    assert (result.table["rse"] * np.sqrt(50 / (needed - 1)) > 0.1).all()
    assert result.weak == ()
    few = pk.information(random_slope(), DESIGN.with_subjects(10), seed=1, simulations=2000)
    assert few.weak == (("add_sd",),)


def test_the_seed_settles_the_result_at_any_thread_count():
    first = pk.information(random_slope(), DESIGN, simulations=500, threads=1)
    again = pk.information(random_slope(), DESIGN, simulations=500, threads=2, seed=first.seed)
    assert first.matrix.equals(again.matrix)


def test_the_plot_has_a_bar_for_each_parameter(result):
    bars = result.plot().axes[0].patches
    np.testing.assert_allclose([bar.get_width() for bar in bars], result.table["rse"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"simulations": 5}, "simulations"),
        ({"simulations": 10**9}, "at most"),
        ({"mcse": 0.1}, "mcse"),
        ({"fixed": {"mean": 1, "sd": 1}}, "Every parameter"),
        ({"fixed": {"other": 1}}, "no parameter"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(pk.PkfilterError, match=cause):
        pk.information(level(), DESIGN, **arguments)
