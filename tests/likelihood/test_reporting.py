"""The Monte Carlo error, repeatability, and what is said when there is no likelihood."""

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import pkfilter as pk
from pkfilter import blas
from tests import cases


@pytest.fixture(scope="module")
def study():
    return cases.saturable_study()


@pytest.mark.parametrize(("filter", "mcse"), [("auto", None), ("bootstrap", 0.3)])
def test_the_reported_error_is_the_spread_over_seeds(study, filter, mcse):
    m, table = cases.saturable(), pk.read_data(study).take(range(12 if filter == "auto" else 3))
    results = [pk.loglik(m, table, seed=seed, filter=filter, mcse=mcse) for seed in range(100)]
    errors = np.array([result.mcse for result in results])
    assert errors.max() <= (mcse or 0.05)
    assert np.std([result.value for result in results], ddof=1) == pytest.approx(np.sqrt((errors**2).mean()), rel=0.25)


@pytest.mark.parametrize("filter", ["auto", "bootstrap"])
def test_threads_change_nothing(study, filter):
    one, two = (pk.loglik(cases.saturable(), study, seed=1, threads=n, filter=filter, mcse=0.2) for n in (1, 2))
    pd.testing.assert_frame_equal(one.subjects, two.subjects, check_exact=True)


def test_linear_algebra_keeps_to_one_thread_and_gets_its_own_back(study, monkeypatch):
    def threads():
        return max(library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas")

    seen, inverse = [], np.linalg.inv
    pk.loglik(cases.saturable(), study)
    blas._controller.cache_clear()  # libraries may have been loaded since
    monkeypatch.setattr(np.linalg, "inv", lambda matrix: seen.append(threads()) or inverse(matrix))
    with threadpool_limits(2):
        before = threads()
        pk.loglik(cases.saturable(), study)
        assert (set(seen), threads()) == ({1}, before)


def test_the_order_of_subjects_changes_nothing(study):
    backwards = study.sort_values("ID", ascending=False, kind="stable")
    one, two = (pk.loglik(cases.saturable(), frame, seed=1).subjects.sort_index() for frame in (study, backwards))
    pd.testing.assert_frame_equal(one, two)


def test_the_seed_is_recorded_and_the_inputs_are_left_alone(study):
    m, before = cases.saturable(), study.copy()
    text = str(m)
    result = pk.loglik(m, study, {"ka": 2})
    assert pk.loglik(m, study, {"ka": 2}, seed=result.seed).value == result.value
    assert str(m) == text
    pd.testing.assert_frame_equal(study, before)


def test_a_subject_with_no_observations_adds_nothing(study):
    result = pk.loglik(cases.saturable(), study.assign(MDV=study.MDV | (study.ID == 3)), seed=1)
    assert result.subjects.loc[3, "loglik"] == 0
    assert result.value == pytest.approx(result.subjects.loglik.sum())


def test_the_default_notices_a_failing_guide():
    result = pk.loglik(cases.wandering_absorption(), pk.datasets.theophylline(), seed=1)
    assert (result.subjects.particles > 1).sum() > 6
    assert result.value == pytest.approx(-129.48, abs=0.25)


def test_an_impossible_subject_is_named():
    frame = cases.events({"TIME": 0, "AMT": 1}, {"TIME": 1, "DV": 1}, {"ID": 7, "TIME": 2, "DV": 1})
    with pytest.warns(UserWarning, match="cannot produce the value 1 of subject 7 at time 2"):
        result = pk.loglik(cases.geometric(), frame)
    assert result.value == -np.inf
    assert not result.subjects.isna().any(axis=None)
    with pytest.raises(pk.ModelError, match="subject 7 at time 2"):
        pk.fit(cases.geometric(), frame)


@pytest.mark.parametrize("value", [0, 0.3])
def test_a_zero_sd_names_its_row(value):
    frame = cases.events({"TIME": 0, "AMT": 320}, {"TIME": 0, "DV": value}, {"TIME": 1, "DV": 5})
    with pytest.raises(pk.ModelError, match=r"SD is zero for subject 1 at time 0 \(row 1"):
        pk.loglik(cases.saturable(), frame, {"add_sd": 0})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filter": "ekf"}, "filter is one of"),
        ({"mcse": 0}, "positive number"),
        ({"particles": 10**9}, "from 1 to"),
        ({"dt": 1e-9}, "time steps"),
        ({"scheme": "euler"}, "needs their length"),
        ({"threads": 0}, "threads"),
        ({"seed": -1}, "seed"),
        ({"params": {"kaa": 1}}, "no parameter 'kaa'"),
        ({"params": {"sigma": -1}}, "at least 0"),
    ],
)
def test_bad_options(study, options, message):
    with pytest.raises(pk.PkfilterError, match=message):
        pk.loglik(cases.saturable(), study, **options)
