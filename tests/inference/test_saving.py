"""Saved fits and checkpoints.

format_1.pkfit is `rich_fit()` as the first release saved it. It must never be written again.
"""

import json
import os
import pickle
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pkfilter as pk
from pkfilter.files import digest, write_text
from pkfilter.inference import checkpoint
from pkfilter.model.storage import to_plain

FORMAT_1 = Path(__file__).with_name("format_1.pkfit")


def rich_model():
    m = pk.Model(start=0)
    slow, _ = m.subgroups({"slow": 0.3, "fast": 0.7}, fixed=True)
    eta_cl, eta_v = m.effects({"cl": 0.2, "v": 0.2}, corr=0.3, law=pk.StudentT(df=5), fixed=True)
    size = (m.covariate("WT", carry="forward") / 70) ** 0.75 * pk.where(m.covariate("SEX") == "F", 0.9, 1)
    varying = pk.exp(eta_cl + m.effect("cl", 0.1, per="OCC", fixed=True))
    cl = m.individual("cl", m.parameter("cl", 4, lower=0, upper=50) * size * varying * (1 - 0.4 * slow))
    amount = m.state("amount", initial=pk.Normal(1, sd=0.1))
    m.dosing(amount, lag=0.1, bioavailability=0.9)
    conc = amount / (m.parameter("v", 30, lower=0) * pk.exp(eta_v))
    m.sde(amount, drift=-cl * conc, diffusion={"shared": m.parameter("sigma", 1, lower=0, fixed=True)})
    m.observe("conc", pk.StudentT(conc, sd=0.3, df=m.parameter("df", np.inf, fixed=True)), lloq=0.3)
    centre = 10 - conc + 0.01 * m.time
    m.observe("effect", pk.Custom(lambda y: y - centre - 2 * pk.log(1 + pk.exp(y - centre)), centre))
    return m


def rich_fit():
    people = {"ID": ["007", "Zoë", "1.10", "=x"], "WT": [55, 70, 90, 64], "SEX": list("FMMF"), "OCC": 1}
    design = pk.Design({"conc": [1, 6, 30], "effect": [2]}, pk.Dose(100, every=2, count=2), covariates=people)
    data = pk.simulate(rich_model(), design, seed=1)
    data = data.assign(MDV=data["MDV"].mask(data["ID"] == "1.10", 1), NOTE=[None, *["a"] * (len(data) - 1)])
    fit = pk.fit(rich_model(), data, seed=2**63 + 5, mcse=0.2)
    runs = pd.DataFrame({"cl": [3.0, np.nan], "v": [np.inf, 31.0], "converged": [True, False]})
    return replace(fit, bootstrap=runs, starts=runs.set_axis([1, 2]).rename_axis("start"))


@pytest.fixture(scope="module")
def fit():
    return rich_fit()


def rewritten(path, change):
    """A copy of the stored file after `change`, with a checksum to match."""
    document = json.loads(FORMAT_1.read_text())
    change(document)
    path.write_text(json.dumps(document | {"sha256": digest(document["content"])}))
    return path


def test_every_field_comes_back_exactly(fit, tmp_path):
    loaded = pk.load(fit.save(tmp_path / "a.pkfit"))
    for field in fields(fit):
        before, after = getattr(fit, field.name), getattr(loaded, field.name)
        if isinstance(before, pd.DataFrame):
            pd.testing.assert_frame_equal(after, before, check_exact=True)
        elif field.name == "spec":
            assert to_plain(after) == to_plain(before) and after.parameters == before.parameters
        elif field.name == "loglik":
            assert vars(after) | {"subjects": None} == vars(before) | {"subjects": None}
            pd.testing.assert_frame_equal(after.subjects, before.subjects, check_exact=True)
        else:
            assert after == before, field.name
    pd.testing.assert_frame_equal(loaded.individuals, fit.individuals, check_exact=True)
    assert (repr(loaded), repr(loaded.data), loaded.data.where(3)) == (repr(fit), repr(fit.data), fit.data.where(3))
    assert pk.loglik(loaded, loaded.data, seed=3, mcse=0.2).value == pk.loglik(fit, fit.data, seed=3, mcse=0.2).value


def test_format_1_opens_whole():
    stored, loaded = json.loads(FORMAT_1.read_text())["content"], pk.load(FORMAT_1)
    assert loaded.params.to_dict() == {p["name"]: float(p["value"]) for p in stored["model"]["parameters"]}
    assert loaded.seed == 2**63 + 5 and loaded.options.mcse == 0.2 and loaded.converged
    assert loaded.individuals.index.tolist() == ["007", "Zoë", "1.10", "=x"]
    assert loaded.se.dropna().index.tolist() == ["cl", "v"] and loaded.bootstrap["converged"].tolist() == [True, False]
    for model in (loaded, rich_model()):
        again = pk.loglik(model, loaded.data, loaded.params, seed=1, mcse=0.2)
        assert again.value == pytest.approx(loaded.loglik.value, abs=4 * np.hypot(again.mcse, loaded.loglik.mcse))


def test_settings_of_other_releases_and_machines_are_tolerated(tmp_path):
    def change(document):
        document["content"]["settings"] = {"seed": 4, "device": "cuda", "added_later": 1}

    assert pk.load(rewritten(tmp_path / "a", change)).options == type(pk.load(FORMAT_1).options)(seed=4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a fit"),
        (b"ID,TIME,DV\n", "not a fit"),
        (pickle.dumps({"a": 1}), "not a fit"),
        (FORMAT_1.read_bytes()[:2000], "cut short"),
        (FORMAT_1.read_bytes().replace(b'"value":0.75', b'"value":0.76'), "checksum"),
        (FORMAT_1.read_bytes().replace(b'"format":1', b'"format":2'), "upgrade pkfilter"),
        (FORMAT_1.read_bytes().replace(b'"pkfilter":"fit"', b'"pkfilter":"checkpoint"'), "holds a checkpoint"),
    ],
    ids=["empty", "table", "pickle", "cut", "digit", "newer", "kind"],
)
def test_bad_files_are_refused(content, message, tmp_path):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(pk.PkfilterError, match=message):
        pk.load(tmp_path / "a")


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d["content"]["model"]["nodes"][0].update(op="__import__"),
        lambda d: d["content"]["data"]["rows"]["time"]["values"].pop(),
        lambda d: d["content"].pop("results"),
    ],
)
def test_content_is_checked_behind_a_valid_checksum(change, tmp_path):
    with pytest.raises(pk.FileError, match="damaged"):
        pk.load(rewritten(tmp_path / "a", change))


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    write_text(tmp_path / "a", "old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(pk.FileError, match="No space"):
        pk.load(FORMAT_1).save(tmp_path / "a")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_bad_places_are_refused(tmp_path):
    pk.datasets.theophylline().to_csv(source := tmp_path / "study.csv", index=False)
    fit = pk.fit(pk.compartment_model(1, "oral", effects=()), source, seed=1)
    for path, message in ((tmp_path, "a folder"), (tmp_path / "no" / "a", "no folder"), (source, "data file")):
        with pytest.raises(pk.FileError, match=message):
            fit.save(path)
    assert pk.load(fit.save(tmp_path / "a")).data == pk.read_data(source)


def test_an_interrupted_fit_goes_on_from_its_checkpoint(tmp_path, monkeypatch):
    data, path = pk.datasets.theophylline(), tmp_path / "progress"
    model = pk.compartment_model(1, "oral", error="additive", start={"ka": 6, "cl": 0.5, "add_sd": 4})
    whole, record, calls = pk.fit(model, data, seed=1), checkpoint.Checkpoint.__call__, []

    def interrupt(self, values):
        record(self, values)
        calls.append(values)
        if len(calls) == 10:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint.Checkpoint, "__call__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        pk.fit(model, data, seed=1, checkpoint=path)
    assert checkpoint.Checkpoint(path, whole.problem).values.tolist() == calls[-1].tolist()
    resumed = pk.fit(model, data, seed=1, checkpoint=path)
    assert resumed.evaluations < whole.evaluations
    assert ((resumed.params - whole.params).abs() / whole.se).max() < 0.1
    kept = path.read_bytes()
    with pytest.raises(pk.FileError, match="other data"):
        pk.fit(model, data.iloc[:-1], checkpoint=path)
    with pytest.raises(pk.FileError, match="another model"):
        pk.fit(model, data, fixed={"ka": 1}, checkpoint=path)
    assert path.read_bytes() == kept
