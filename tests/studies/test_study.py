import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pkfilter as pk
from pkfilter.studies import replicates
from tests.studies.cases import assert_same_study, level, random_slope

SMALL = {"few": pk.Design([1], subjects=6), "more": pk.Design([1, (2, 3)], subjects=6)}


def test_figures_match_normal_theory():
    """With n samples, the mean has SD σ/√n, and n σ̂²/σ² is χ² with n − 1 degrees of freedom."""
    n, z, count = 6, stats.norm.ppf(0.9), 150
    result = pk.study(level(), SMALL["few"], {"mean": 5}, replicates=count, level=0.8, seed=1, workers=1)
    mean, sd = (result.table.loc["design", name] for name in ("mean", "sd"))
    law = stats.chi(n - 1, scale=2 / np.sqrt(n))
    exact = [
        (mean, "bias", 0),
        (mean, "rmse", 2 / np.sqrt(n)),
        (mean, "coverage", 2 * stats.t(n - 1).cdf(z * np.sqrt((n - 1) / n)) - 1),
        (sd, "bias", law.mean() - 2),
        (sd, "sd", law.std()),
        (sd, "coverage", np.diff(law.cdf(2 * np.exp(np.array([-z, z]) / np.sqrt(2 * n))))[0]),
    ]
    for row, column, value in exact:
        assert abs(row[column] - value) < 3.5 * row[f"{column}_mcse"], (row.name, column)
    assert mean["bias_mcse"] == pytest.approx(2 / np.sqrt(n * count), rel=3.5 / np.sqrt(2 * count))
    assert np.isnan(result.designs.loc["design", "power"])


def test_a_replicate_can_be_repeated_by_hand():
    result = pk.study(level(), SMALL, replicates=2, seed=1)
    seed = result.fits.loc[("more", 2), "seed"]
    fit = pk.fit(level(), pk.simulate(level(), SMALL["more"], seed=seed), seed=seed)
    assert result.estimates.loc["more", 2].tolist() == fit.params.tolist()
    assert result.se.loc["more", 2].tolist() == fit.se.tolist()


def test_noise_is_detected_where_it_is_and_sits_on_its_bound_where_it_is_not():
    design = pk.Design([1, 2, 4, 8], subjects=30)
    noisy = pk.study(random_slope(), design, {"sigma": 0.5}, replicates=3, seed=1)
    assert noisy.null == {"sigma": 0} and noisy.designs.loc["design", "power"] == 1
    quiet = pk.study(random_slope(), design, {"sigma": 0}, replicates=16, seed=1, workers=1)
    assert stats.binomtest(int(16 * quiet.table.loc[("design", "sigma"), "on_bound"]), 16, 0.5).pvalue > 0.001
    assert stats.binomtest(int(16 * quiet.designs.loc["design", "power"]), 16, 0.05).pvalue > 0.001
    assert [bar.get_height() for bar in noisy.plot().axes[-1].patches] == [1]


def test_wrong_models_are_fitted_to_the_true_one():
    design = pk.Design([1, 2, 4, 8], subjects=30)
    ode = pk.study(random_slope(), design, fixed={"sigma": 0}, replicates=5, seed=1)
    row = ode.table.loc["design", "add_sd"]
    assert row["bias"] > 4 * row["bias_mcse"] and row["coverage"] == 0
    assert "sigma" not in ode.estimates and not ode.null
    other = pk.study(random_slope(law=pk.StudentT(df=4)), design, fit_model=level(), replicates=2, seed=1)
    assert other.estimates.notna().all(axis=None) and other.table[["true", "bias", "coverage"]].isna().all(axis=None)


def test_failed_fits_are_counted(monkeypatch):
    whole = pk.study(level(), SMALL["more"], replicates=4, level=0.999999, seed=1)
    maximise, doomed = replicates.maximise, set(whole.fits["seed"].iloc[:3])

    def failing(problem, *rest):
        if problem.options.seed in doomed:
            raise pk.ModelError("The likelihood is zero.")
        return maximise(problem, *rest)

    monkeypatch.setattr(replicates, "maximise", failing)
    result = pk.study(level(), SMALL["more"], replicates=4, level=0.999999, seed=1, workers=1)
    assert result.designs.loc["design", ["replicates", "failed"]].tolist() == [4, 3]
    assert (whole.table["coverage"] == 1).all() and (result.table["coverage"] == 0.25).all()
    assert result.estimates["mean"].isna().tolist() == [True, True, True, False]
    assert "3 of 4 fits failed" in str(result) and "likelihood is zero" in str(result)


def test_a_checkpoint_cut_anywhere_resumes_to_the_same_result(tmp_path):
    path = tmp_path / "study.jsonl"
    whole = pk.study(level(), SMALL, replicates=2, checkpoint=path)
    content = path.read_bytes()
    assert len([json.loads(line) for line in content.splitlines()]) == 5
    for end in (content.index(b"\n"), content.index(b"\n") + 30, len(content) - 1, len(content)):
        path.write_bytes(content[:end])
        assert_same_study(pk.study(level(), SMALL, replicates=2, checkpoint=path), whole)
        assert path.read_bytes() == content
    longer = pk.study(level(), SMALL, replicates=3, checkpoint=path)
    assert_same_study(longer, pk.study(level(), SMALL, replicates=3, seed=whole.seed))
    assert len(path.read_bytes().splitlines()) == 7


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 2}, "seed"),
        ({"params": {"sd": 1}}, "values"),
        ({"fixed": {"sd": 1}}, "fitted model"),
        ({"designs": {"few": SMALL["few"], "more": pk.Design([1, (2, 4)], subjects=6)}}, "designs"),
        ({"draws": 64}, "options"),
    ],
)
def test_the_checkpoint_of_another_study_is_refused_and_kept(tmp_path, change, cause):
    arguments = {"designs": SMALL, "replicates": 1, "seed": 1, "checkpoint": tmp_path / "study.jsonl"}
    pk.study(level(), **arguments)
    content = arguments["checkpoint"].read_bytes()
    with pytest.raises(pk.FileError, match=cause):
        pk.study(level(), **arguments | change)
    assert arguments["checkpoint"].read_bytes() == content


def test_other_files_and_edited_lines_are_refused_and_kept(tmp_path):
    path = tmp_path / "study.jsonl"
    pk.study(level(), SMALL, replicates=1, checkpoint=path)
    edited = path.read_text().replace('"replicate": 1', '"replicate": 2', 1)
    for content, cause in ((edited, "Line 2"), ("ID,TIME,DV\n", "not a study checkpoint")):
        path.write_text(content)
        with pytest.raises(pk.FileError, match=cause):
            pk.study(level(), SMALL, replicates=1, checkpoint=path)
        assert path.read_text() == content


def test_names_stay_text_in_the_plot():
    designs = {"$x^$": pd.DataFrame({"ID": range(6), "TIME": 1.0, "DV": 0.0})}
    figure = pk.study(level(), designs, replicates=2, seed=1).plot()
    figure.canvas.draw()
    assert figure.axes[0].get_xticklabels()[0].get_text().startswith(r"\$x^\$")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"replicates": 0}, "replicates"),
        ({"replicates": 10**9}, "limit"),
        ({"level": 95}, "level"),
        ({"designs": {}}, "at least one"),
        ({"designs": list(SMALL.values())}, "mapping"),
        ({"designs": pk.Design([1], pk.Dose(1, state="gut"))}, "is no state"),
        ({"null": {"sigma": 0}}, "no parameter"),
        ({"null": {"sd": 1}, "fixed": {"sd": 2}}, "cannot be tested"),
        ({"executor": 4}, "Executor"),
        ({"workers": 0}, "workers"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(pk.PkfilterError, match=cause):
        pk.study(level(), **{"designs": SMALL, "replicates": 1} | arguments)


def test_a_null_with_no_chi_square_law_is_judged_against_the_pooled_bootstrap():
    """With no amplitude, the rate has no meaning."""
    m = pk.Model()
    z = m.state("z", initial=m.parameter("amplitude", 10, lower=0))
    m.sde(z, drift=-m.parameter("rate", 0.5, lower=0.1, upper=2) * z)
    m.observe("y", pk.Normal(z, sd=1))
    design = pk.Design([0.5, 1, 2, 4], subjects=3)
    result = pk.study(m, design, null={"amplitude": 0}, replicates=5, level=0.8, seed=1, workers=1)
    assert result.fits["pvalue"].tolist() == [1 / 6] * 5
    assert result.designs.loc["design", "power"] == 1
