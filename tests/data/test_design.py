import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import kstest

import pkfilter as pk
from pkfilter.data.design import as_table

WT, SEX = pk.Model().covariate("WT"), pk.Model().covariate("SEX")


def test_a_sample_at_a_dose_is_a_trough():
    doses = [pk.Dose(100, every=6, count=2), pk.Dose(50, time=12, duration=2, state=2)]
    table = pk.Design([12, 0, 1], doses, subjects=2).table()
    assert table.subjects.tolist() == [1, 2]
    assert table.time.tolist() == [0, 0, 1, 12, 12] * 2
    assert table.amt.tolist() == [0, 100, 0, 0, 50] * 2
    assert (table.n_doses, table.ii[1], table.dur[4], table.cmt[4]) == (6, 6, 2, "2")
    assert pk.read_data(table.to_frame()) == table


def test_values_filled_into_a_design_count():
    assert pk.read_data(pk.Design([1, 2], pk.Dose(1)).to_frame().assign(DV=[np.nan, 5, 4])).n_observations == 2


def test_steady_state_doses():
    steady = {"every": 12, "steady_state": True}
    doses = [pk.Dose(1), pk.Dose(2, **steady), pk.Dose(3, **steady), pk.Dose(4, time=24, **steady)]
    table = pk.Design([0, 24], doses).table()
    assert table.amt.tolist() == [2, 3, 0, 1, 0, 4]
    assert table.ss.tolist() == [1, 2, 0, 0, 0, 1]


def test_amounts_from_covariates():
    dose = pk.Dose(2 * WT * pk.where(SEX == "F", 0.5, 1), state=pk.Model().state("gut"))
    table = pk.Design([1], dose, covariates={"wt": [50, 80], "SEX": ["F", "M"], "TAU": 3}).table()
    assert table.amt.tolist() == [50, 0, 160, 0]
    assert table.cmt[0] == "gut"
    assert (table.column("TAU").tolist(), table.ii.any()) == ([3] * 4, False)


def test_endpoints_and_their_limits():
    named = pk.Design({"conc": [2, 1], "effect": [1]}, lloq={"conc": 0.1}).table()
    assert list(named.dvid) == ["conc", "effect", "conc"]
    np.testing.assert_array_equal(named.column("LLOQ"), [0.1, np.nan, 0.1])
    numbered = pk.Design([[1, 2], [3]], lloq=[0.1, 5]).table()
    assert (list(numbered.dvid), numbered.column("LLOQ").tolist()) == (["1", "1", "2"], [0.1, 0.1, 5])


def test_windows_are_uniform_seeded_and_kept_when_subjects_are_added():
    design = pk.Design([(2, 6), 12], subjects=2000)
    times = design.table(seed=3).time
    assert kstest(times[::2], "uniform", (2, 4)).pvalue > 0.001
    assert (times[1::2] == 12).all()
    assert design.with_subjects(5).table(seed=3).time.tolist() == times[:10].tolist()
    assert design.table(seed=4).time[0] != times[0]


def test_arms_and_changed_copies():
    design = pk.Design([1], pk.Dose(WT), covariates={"WT": [50, 80]}) + pk.Design([2, 3])
    assert design.table().column("ARM").tolist() == [1, 1, 1, 1, 2, 2]
    changed = design.with_subjects(3, arm=0).with_times([9], arm=1).table()
    assert changed.amt[changed.evid == 1].tolist() == [50, 80, 50]
    assert changed.time[changed.evid == 0].tolist() == [1, 1, 1, 9]
    assert (design.n_subjects, design.n_samples, sum([design, design]).n_subjects) == (3, 4, 6)
    assert pickle.loads(pickle.dumps(design)).table() == design.table()
    assert "Arm 2: 1 subject" in repr(design)


def test_subjects_keep_their_own_ids_while_those_are_distinct():
    design = pk.Design([1], covariates=pd.DataFrame({"ID": ["b", "a"], "WT": [1, 2]}))
    assert design.table().subjects.tolist() == ["b", "a"]
    assert (design + design).table().subjects.tolist() == [1, 2, 3, 4]


def test_any_event_table_is_a_design():
    design = pk.Design([(0, 1)], pk.Dose(1))
    assert as_table(design, seed=1) == as_table(design.to_frame(seed=1)) != as_table(design)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pk.Dose(-1), "negative"),
        (lambda: pk.Dose(pk.Model().parameter("f", 1)), "covariates only"),
        (lambda: pk.Dose(1, count=2), "needs every="),
        (lambda: pk.Dose(1, every=12), "needs count="),
        (lambda: pk.Dose(1, duration=0), "positive"),
        (lambda: pk.Dose(1, duration=1, rate=1), "not both"),
        (lambda: pk.Dose(1, state=0), "from 1"),
        (lambda: pk.Dose(1, every=1, count=10**9), "at most"),
        (lambda: pk.Design([]), "at least one"),
        (lambda: pk.Design(5), "is a list"),
        (lambda: pk.Design([np.nan]), "finite"),
        (lambda: pk.Design([1, [2, 3]]), "is a tuple"),
        (lambda: pk.Design([(3, 2)]), "earliest"),
        (lambda: pk.Design([1], 100), "pk.Dose"),
        (lambda: pk.Design([1], subjects=3, covariates={"WT": [1, 2]}), "2 rows"),
        (lambda: pk.Design([1], covariates={"AMT": 1}), "standard column"),
        (lambda: pk.Design([1], lloq={"conc": 1}), "names the endpoint"),
        (lambda: pk.Design([1]).with_subjects(2, arm=1), "position"),
        (lambda: pk.Design([1], pk.Dose(WT)).table(), "needs WT"),
        (lambda: pk.Design([1], pk.Dose(WT), covariates={"WT": [1, None]}).table(), "subject 2"),
        (lambda: pk.Design([1], subjects=10**12).table(), "limit"),
    ],
)
def test_designs_with_no_meaning_are_refused(make, message):
    with pytest.raises(pk.PkfilterError, match=message):
        make()
