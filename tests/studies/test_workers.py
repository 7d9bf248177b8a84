import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info

import pkfilter as pk
from pkfilter import workers
from pkfilter.filters.launch import resolve_threads
from pkfilter.workers import run_all
from tests.studies.cases import assert_same_study, random_slope, wait_until

UNGUARDED = """
import os, signal, sys, time
from pkfilter.workers import run_all

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits a handler that ignores it

def nap(item):
    open(os.path.join(sys.argv[1], str(os.getpid())), "w").close()
    time.sleep(60 if item else 0.2)

print("started", flush=True)
list(run_all(nap, range(100), workers=2))
"""


@pytest.fixture
def limits():
    """A lambda travels by value, so workers need not import this file."""
    return lambda _: (os.getpid(), resolve_threads(None), {pool["num_threads"] for pool in threadpool_info()})


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(workers, "_START_SECONDS", 0)


def test_short_work_stays_here(limits):
    assert [(i, pid) for i, (pid, *_) in run_all(limits, range(3), workers=2)] == [(i, os.getpid()) for i in range(3)]


def test_processes_keep_to_a_core_each(eager, limits):
    results = dict(run_all(limits, range(5), workers=2))
    assert sorted(results) == list(range(5))
    assert all(results[i][0] != os.getpid() and results[i][1:] == (1, {1}) for i in range(1, 5))


def test_a_study_is_the_same_here_in_processes_and_on_threads(eager):
    arguments = {"designs": pk.Design([1, 2, (4, 8)], subjects=12), "replicates": 3, "seed": 1}
    here = pk.study(random_slope(), **arguments, workers=1)
    assert_same_study(pk.study(random_slope(), **arguments, workers=2), here)
    with ThreadPoolExecutor(2) as threads:
        assert_same_study(pk.study(random_slope(), **arguments, executor=threads), here)


def test_threads_get_a_core_each_and_the_caller_gets_its_own_back(monkeypatch, limits):
    monkeypatch.setenv("PKFILTER_THREADS", "7")
    before = limits(None)
    with ThreadPoolExecutor(2) as threads:
        assert {result[1] for _, result in run_all(limits, range(4), executor=threads)} == {1}
    assert limits(None) == before


def test_an_error_is_raised_and_cancels_the_rest():
    started = []

    def fail(item):
        started.append(item)
        time.sleep(0.05)
        raise KeyError(item)

    with ThreadPoolExecutor(1) as thread, pytest.raises(KeyError):
        list(run_all(fail, range(100), executor=thread))
    assert len(started) < 50


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
def test_an_unguarded_script_stops_with_its_workers_in_the_middle_of_their_tasks(tmp_path, how):
    script, marks = tmp_path / "script.py", tmp_path / "marks"
    script.write_text(UNGUARDED)
    marks.mkdir()
    with subprocess.Popen([sys.executable, script, marks], stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            wait_until(lambda: len(list(marks.iterdir())) == 3)
            (os.killpg if how == "SIGINT" else os.kill)(process.pid, getattr(signal, how))
            output = process.communicate(timeout=30)[0]  # the workers hold the pipe open for as long as they live
        finally:
            process.kill()
    assert output == b"started\n"
