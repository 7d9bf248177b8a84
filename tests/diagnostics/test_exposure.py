import numpy as np
import pytest
from scipy import integrate, stats

import pkfilter as pk
from pkfilter.diagnostics.heavy import exponentiated

STEADY = pk.Dose(100, every=12, steady_state=True)


def assert_share(found, exact, count):
    assert found == pytest.approx(exact, abs=4 * np.sqrt(exact * (1 - exact) / count))


def test_each_subject_has_the_textbook_exposure(bolus):
    regimens = {
        "steady": STEADY,
        "third": pk.Dose(100, every=12, count=3),
        "infused": pk.Dose(100, every=12, duration=1.7, steady_state=True),
    }
    result = pk.exposure(bolus(), regimens, target={"auc": (20, None), "cmax": (0, 1e9)}, seed=1)
    steady, third, infused = (result.subjects[result.subjects["regimen"] == name] for name in regimens)
    cl = steady["cl"].to_numpy()
    left = np.exp(-cl / 30 * 12)
    np.testing.assert_allclose(steady["auc"], 100 / cl, rtol=1e-6)
    np.testing.assert_allclose(steady["trough"], 100 / 30 * left / (1 - left), rtol=1e-6)
    np.testing.assert_allclose(third["cmax"], 100 / 30 * (1 + left + left**2), rtol=1e-6)
    np.testing.assert_allclose(third["auc"], 100 / cl * (1 - left**3), rtol=1e-6)
    np.testing.assert_allclose(infused["cmax"], 100 / 1.7 / cl * -np.expm1(-cl / 30 * 1.7) / (1 - left), rtol=1e-6)
    np.testing.assert_allclose(infused["auc"], 100 / cl, rtol=1e-3)
    np.testing.assert_allclose(infused["tmax"], 1.7)
    assert (third["tmax"] == 0).all()
    assert_share(result.attainment["steady"], stats.norm.cdf(np.log(5 / 4) / 0.7), 2000)
    assert result.table.loc[("steady", "auc"), "mean"] == pytest.approx(25 * np.exp(0.245), rel=4 * 0.8 / 2000**0.5)
    assert len(result.plot().axes) == 4


def test_the_trough_comes_before_a_dose_at_the_end_of_the_window(bolus):
    doses = [pk.Dose(100), pk.Dose(500, time=6)]
    people = pk.exposure(bolus(), doses, window=(2, 6), subjects=20, seed=1).subjects
    np.testing.assert_allclose(people["trough"], 100 / 30 * np.exp(-people["cl"] / 5), rtol=1e-6)
    np.testing.assert_allclose(people["cmax"], 100 / 30 * np.exp(-people["cl"] / 15), rtol=1e-6)


def test_a_fit_brings_its_subjects_covariates(bolus):
    m = bolus()
    data = pk.simulate(m, pk.Design([1, 6], pk.Dose(100), covariates={"WT": [10, 20, 40, 80]}), seed=1)
    fit = pk.fit(m, data, fixed={"v": 30, "sd": 0.15}, seed=1)
    people = pk.exposure(fit, pk.Dose(3 * m.covariate("WT")), subjects=40).subjects
    np.testing.assert_allclose(people["cmax"], np.repeat([1, 2, 4, 8], 10), rtol=1e-6)
    np.testing.assert_allclose(pk.exposure(fit, subjects=40).subjects["cmax"], 100 / 30)


def test_no_mean_is_given_for_what_inherits_a_heavy_tail(bolus, tangled):
    for model, df in ((bolus(pk.StudentT(df=4)), 4), (tangled.model, 5)):
        result = pk.exposure(model, STEADY, subjects=100, points=20, seed=1)
        assert list(result.table.columns) == ["5%", "median", "95%"]
        assert f"Student-t, df = {df}" in repr(result)
        assert "mean of cl is infinite" in result._repr_html_()


def test_a_bounded_parameter_has_a_mean():
    m = pk.Model()
    eta = m.effect("a", 0.3, law=pk.StudentT(df=4))
    parts = [m.individual(name, x) for name, x in {"f": pk.expit(eta), "k": pk.exp(-eta), "s": 2 + eta}.items()]
    m.observe("y", pk.Normal(sum(parts), sd=1))
    assert exponentiated(m.spec, ["eta_a"]) == ["k"]


def test_the_tails_of_one_effect(bolus):
    result = pk.tail_check(bolus(), STEADY, limits={"auc": (None, 200)}, subjects=10_000, seeds=4, seed=1)
    laws = result.laws.loc["eta_cl"]
    assert laws.loc["student", "scale"] == pytest.approx(0.495, abs=5e-4)
    assert laws.loc["normal", "beyond"] == pytest.approx(0.00270, abs=5e-6)
    assert laws.loc["student", "beyond"] == pytest.approx(0.0132, abs=5e-5)
    for law in laws.index:
        assert_share(result.table.loc[("eta_cl", law), "beyond"], laws.loc[law, "beyond"], 40_000)
    assert_share(result.table.loc[("auc", "student"), "beyond"], stats.t.sf(np.log(8) / 0.495, 4), 40_000)
    assert result.subjects.query("law == 'mixture'")["eta_cl"].std() == pytest.approx(0.7, rel=4 * 1.4 / 200)
    assert result.stability.loc["cl"].loc["student", "99.9%"].nunique() == 4
    assert result.extremes["largest_sd"].max() == pytest.approx(result.subjects["eta_cl"].abs().max() / 0.7)
    assert "df = 4" in repr(result)
    assert "mean of cl is infinite" in repr(result)
    assert len(result.plot().axes) == 5


def test_effects_in_one_block_are_dependent_under_a_diagonal_covariance():
    m = pk.Model()
    a, b = m.effects({"a": 1, "b": 0.5}, corr=None)
    m.observe("y", pk.Normal(a + b + m.effect("c", 1), sd=1))
    both = pk.tail_check(m, pk.Design([1]), threshold=2, subjects=20_000, seeds=2, seed=1).dependence["both"]
    shared = integrate.quad(lambda w: (2 * stats.norm.sf(2 * np.sqrt(w / 2))) ** 2 * stats.chi2.pdf(w, 4), 0, 80)[0]
    alone = 2 * stats.t.sf(2 * np.sqrt(2), 4)
    assert shared > 4 * alone**2
    assert_share(both["eta_a", "eta_b", "student"], shared, 40_000)
    assert_share(both["eta_a", "eta_c", "student"], alone**2, 40_000)
    assert_share(both["eta_a", "eta_b", "normal"], (2 * stats.norm.sf(2)) ** 2, 40_000)


def test_the_tail_check_takes_the_whole_hierarchy(tangled):
    result = pk.tail_check(tangled.model, tangled.data, subjects=80, seeds=2, seed=1)
    assert result.laws.loc[("eta_cl_OCC", "student"), "description"] == "Student-t, df = 5"
    assert result.subjects["auc"].gt(0).all()


@pytest.mark.parametrize(
    ("check", "regimen", "options"),
    [
        (pk.exposure, None, {}),
        (pk.exposure, pk.Dose(100), {}),
        (pk.exposure, [100], {}),
        (pk.exposure, STEADY, {"window": (5, 1)}),
        (pk.exposure, STEADY, {"target": {"auc": 3}}),
        (pk.exposure, STEADY, {"target": {"peak": (1, 2)}}),
        (pk.exposure, STEADY, {"endpoint": "effect"}),
        (pk.exposure, STEADY, {"subjects": 10**9}),
        (pk.tail_check, STEADY, {"df": 2}),
        (pk.tail_check, STEADY, {"mixture": 0.1}),
    ],
)
def test_bad_input_is_refused(bolus, check, regimen, options):
    with pytest.raises(pk.OptionError):
        check(bolus(), regimen, **options)
