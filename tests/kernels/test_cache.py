import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pkfilter as pk
from pkfilter.filters.entry import with_disk_cache
from pkfilter.kernels import cache
from tests import cases

SCRIPT = """
import pkfilter as pk
from tests import cases
print(pk.loglik(cases.saturable(), cases.saturable_study(), seed=1).value)
"""


def test_a_damaged_entry_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PKFILTER_CACHE", str(tmp_path))
    assert cache.cached("key", lambda: b"made") == cache.cached("key", lambda: b"other") == b"made"
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.cached("key", lambda: b"again") == b"again"


def test_an_unusable_folder_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("")
    monkeypatch.setenv("PKFILTER_CACHE", str(tmp_path / "file"))
    assert cache.cached("key", lambda: b"made") == b"made"
    assert not with_disk_cache("numba", lambda uses_numbas_cache: uses_numbas_cache)


def in_a_new_process(**environment):
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=os.environ | environment, cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_processes_share_a_new_cache_and_survive_its_damage(tmp_path):
    """Built for a processor with no wide vectors, which must agree with this one."""
    settings = {"PKFILTER_CACHE": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: in_a_new_process(**settings), range(2))
    for entry in tmp_path.rglob("*"):
        if entry.is_file():
            entry.write_bytes(entry.read_bytes()[: entry.stat().st_size // 2])
    assert first == second == in_a_new_process(**settings)
    assert first == pytest.approx(pk.loglik(cases.saturable(), cases.saturable_study(), seed=1).value, abs=1e-4)
