"""The `pkfilter` command gives the library's answers, and meets a user's errors with a message."""

import io
import json
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import pkfilter as pk
from pkfilter.cli.main import main

ORAL = ["--absorption", "oral", "--error", "additive"]
COMMAND = [sys.executable, "-m", "pkfilter"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pk.datasets.theophylline().to_csv("study.csv", index=False)
    Path("models.py").write_text(
        "import pkfilter as pk\nprint('chatter')\n"
        "def oral():\n    return pk.compartment_model(1, 'oral', error='additive')\n"
        "def broken():\n    return 1 / 0\n"
    )


@pytest.fixture
def run(capsys):
    def as_json(*arguments):
        assert main([*arguments, "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return as_json


def oral(**options):
    return pk.compartment_model(1, "oral", error="additive", **options)


def test_help_imports_nothing_heavy():
    shown = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True)
    assert shown.returncode == 0 and "simulate" in shown.stdout
    assert "numpy" not in shown.stderr


@pytest.mark.parametrize("command", ["demo", "check", "loglik", "fit", "profile", "simulate", "study", "report"])
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--json" in capsys.readouterr().out


def test_check_passes_the_readers_flags(run):
    rows = "ID;TIME;AMT;LEVEL;DVID;Größe\n1;0;5;;;1\n1;1;;ND;pk;1\n1;2;;BLQ;pk;1\n1;3;;1,5;pk;1\n1;3;;70;pd;1\n"
    Path("odd.csv").write_text(rows, "cp1252")
    flags = "--column DV=LEVEL --missing ND --lloq 0.1 --encoding cp1252 --endpoint pk --compartments 2"
    found = run("check", "odd.csv", *flags.split())
    data = found["data"]
    assert (data["n_observations"], data["n_censored"], data["covariates"]) == (2, 1, ["Größe"])
    assert data["ranges"]["DV"]["max"] == 1.5 and "q2" in found["model"]["params"]


def test_loglik_of_a_model_file_is_the_librarys(run):
    found = run("loglik", "study.csv", "--model", "models.py:oral", "--set", "ka=1.5,cl=2.5", "--seed", "3")
    expected = pk.loglik(oral(), "study.csv", {"ka": 1.5, "cl": 2.5}, seed=3)
    assert found["loglik"] == expected.value
    assert [row["ID"] for row in found["subjects"]] == list(range(1, 13))


def test_fit_then_profile_report_and_simulate(run):
    arguments = ["fit", "study.csv", *ORAL, "--fix", "omega_v=0.1", "--seed", "1"]
    found, expected = run(*arguments), pk.fit(oral(data="study.csv"), "study.csv", fixed={"omega_v": 0.1}, seed=1)
    assert found["params"] == expected.params.to_dict() == pk.load("study.pkfit").params.to_dict()
    assert found["se"]["omega_v"] is None
    assert run(*arguments)["files"] == {"fit": "study-2.pkfit"}

    (row,) = run("profile", "study.pkfit", "cl", "--seed", "2", "--plot", "cl.png", "-o", "cl.csv")["intervals"]
    assert (row["low"], row["high"]) == tuple(pk.profile(expected, "cl", seed=2).interval)
    assert Path("cl.png").read_bytes().startswith(b"\x89PNG") and pd.read_csv("cl.csv").iloc[0, 0] == "cl"

    assert run("report", "study.pkfit", "--compare", "study-2.pkfit")["files"] == {"report": "study.html"}
    assert "study-2.pkfit" in Path("study.html").read_text("utf-8")

    run("simulate", "--model", "study.pkfit", "--seed", "5", "-o", "new.csv")
    assert pk.read_data("new.csv").dv.tobytes() == pk.read_data(pk.simulate(expected, "study.csv", seed=5)).dv.tobytes()


def test_simulate_prints_a_table_from_flags(capsys):
    schedule = "--times 1,4 --dose 100 --every 12 --steady-state --subjects 3 --seed 1"
    assert main(["simulate", *ORAL, *schedule.split()]) == 0
    expected = pk.simulate(oral(), pk.Design([1, 4], pk.Dose(100, every=12, steady_state=True), 3), seed=1)
    assert pd.read_csv(io.StringIO(capsys.readouterr().out))["DV"].dropna().tolist() == pytest.approx(
        expected["DV"].dropna().tolist()
    )


def test_study_compares_schedules(run):
    flags = "--effects none --times 1,4,12 --times 0.5,2,24 --dose 300 --subjects 8 --replicates 3 --workers 1 --seed 1"
    found = run("study", *ORAL, *flags.split(), "-o", "fits.csv")
    assert {row["design"] for row in found["table"]} == {"1,4,12", "0.5,2,24"}
    assert len(pd.read_csv("fits.csv")) == 6


def test_a_scheduler_does_the_fits_and_changes_no_result(run):
    distributed = pytest.importorskip("distributed")
    flags = "--effects none --times 1,4,12 --dose 300 --subjects 8 --replicates 3 --seed 1"
    local = run("study", *ORAL, *flags.split(), "--workers", "1")
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        assert run("study", *ORAL, *flags.split(), "--scheduler", cluster.scheduler_address) == local
        assert cluster.scheduler.n_tasks == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check absent.csv", "Cannot open absent.csv"),
        ("check study.csv --encoding utf-16", "is --encoding"),
        ("check study.csv --endpoint 2", "no DVID"),
        ("check study.csv --model absent.py", "no model file"),
        ("check study.csv --model models.py", "The file has: oral, broken"),
        ("check study.csv --model models.py:broken", "line 6: ZeroDivisionError"),
        ("check study.csv --model models.py:oral --noise additive", "cannot go with --model"),
        ("loglik study.csv --absorption oral --set kel=1", "no parameter 'kel'"),
        ("loglik study.csv --absorption nasal", "not 'nasal'"),
        ("fit study.csv -o ./study.csv", "also an input"),
        ("fit study.csv --model models.py:oral --report models.py", "also an input"),
        ("fit study.csv -o a --report a", "another output"),
        ("fit study.csv -o absent/a", "no folder"),
        ("fit study.csv -o .", "path of a file"),
        ("profile study.csv", "not a fit"),
        ("profile study.csv --plot a.txt", ".png"),
        ("simulate", "Give an event table"),
        ("simulate --times 1 --every 2", "--dose"),
        ("simulate study.csv -o study.csv", "also an input"),
        ("demo --folder study.csv", "Cannot make the folder"),
    ],
)
def test_a_users_error_is_a_message_and_changes_nothing(line, message, capsys):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(line.split()) == 1
    shown = capsys.readouterr()
    assert message in shown.err and not shown.out
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_oral_data_do_not_pass_silently_for_intravenous(capsys):
    assert main(["check", "study.csv", "--compartments", "1"]) == 0
    assert "this model is intravenous" in capsys.readouterr().err


def test_a_fit_outlives_the_loss_of_its_folder(run, monkeypatch, tmp_path):
    def fit_and_remove(*arguments, fit=pk.fit, **options):
        Path("results").rmdir()
        return fit(*arguments, **options)

    Path("results").mkdir()
    monkeypatch.setattr("pkfilter.inference.fitting.fit", fit_and_remove)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    found = run("fit", "study.csv", *ORAL, "-o", "results/a.pkfit")
    assert pk.load(found["files"]["fit"]).params.to_dict() == found["params"]


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_stops_even_inside_compiled_code():
    Path("slow.py").write_text(
        "import hashlib\nprint('started', flush=True)\nhashlib.pbkdf2_hmac('sha256', b'', b'', 10**9)\n"
    )
    command = [*COMMAND, "fit", "study.csv", "--model", "slow.py"]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs inherit SIG_IGN
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=heed) as process:
        try:
            assert process.stderr.readline() == b"started\n"
            time.sleep(0.3)
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 130  # the call itself takes minutes
        finally:
            process.kill()
        assert b"Traceback" not in process.stderr.read()


def test_the_demo_finds_the_wandering_rate(run):
    found = run("demo")
    assert found["fit"]["converged"] and found["fit"]["loglik"] > found["constant_fit"]["loglik"] + 20
    assert pk.load("pkfilter-demo/wandering.pkfit").params["sigma"] == pytest.approx(3, abs=found["fit"]["se"]["sigma"])
    assert "Not available" not in Path("pkfilter-demo/report.html").read_text("utf-8")
    assert main(["demo", "--folder", "pkfilter-demo"]) == 1
