"""What NVIDIA's real compiler and driver interface do on a machine with no GPU, each in a process of its own."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import pkfilter as pk
from tests.cases import events, geometric

ROOT = Path(__file__).parents[2]
HAS_CUDA = find_spec("numba_cuda") is not None

REQUESTS = """
from concurrent.futures import ThreadPoolExecutor
import pkfilter as pk
from tests.cases import geometric
model, design = geometric(), pk.Design([1, 2], pk.Dose(10), 3)
data = pk.simulate(model, design, seed=1)
for call in (
    lambda: pk.loglik(model, data, device="cuda"),
    lambda: pk.fit(model, data, device="cuda"),
    lambda: pk.information(model, design, device="cuda"),
    lambda: pk.study(model, design, device="cuda"),
    lambda: pk.study(model, design, replicates=2, device="cuda", executor=ThreadPoolExecutor(1)),
):
    try:
        call()
    except pk.OptionError as error:
        print(error)
"""


def python(*arguments):
    settings = os.environ | {"NUMBA_ENABLE_CUDASIM": "0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=settings, capture_output=True, timeout=900)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-4000:]
    return done.stdout.decode()


def test_every_request_says_what_is_missing():
    assert python("-c", REQUESTS).count("found no NVIDIA GPU" if HAS_CUDA else ".[cuda]") == 5


def test_an_unknown_device_is_refused():
    with pytest.raises(pk.OptionError, match="device is one of 'cpu', 'cuda', not 'gpu'"):
        pk.loglik(geometric(), events({"TIME": 1, "DV": 1.0}), device="gpu")


@pytest.mark.skipif(not HAS_CUDA, reason="needs numba-cuda")
@pytest.mark.parametrize("model", ["saturable", "additive_theophylline"])
def test_the_kernel_compiles_for_an_h100(model, tmp_path):
    python("-m", "tests.gpu.ptx", model, str(tmp_path))
    ptx = (tmp_path / "kernel.ptx").read_text()
    assert ".target sm_90" in ptx and ptx.count(".entry") == 1 and "fma.rn.f64" in ptx
    assert ".extern .func" not in ptx, "the kernel needs no allocator or other library"
    assert not re.search(r"(ld|st)\.(\w+\.)*[ubs]8\b", ptx), "a record is read a byte at a time"
    assert (tmp_path / "kernel.cubin").read_bytes().startswith(b"\x7fELF")
    assert python("-m", "tests.gpu.ptx", model, str(tmp_path)).split() == ["loaded"]
    assert (tmp_path / "kernel.ptx").read_text() == ptx
