import ctypes
import re

import llvmlite.binding as llvm
import numpy as np
import pytest
from scipy import special, stats

from pkfilter.kernels import compiler, maths, random
from pkfilter.kernels.layout import Variant
from pkfilter.kernels.lowering import vector_module
from pkfilter.kernels.programs import build, row
from pkfilter.model.expression import OPERATIONS, apply
from tests import cases

SPECIAL = [0.0, -1.0, np.inf, -np.inf, np.nan, 1e-310, 1e308]


def run(name, expr, *columns):
    address = compiler.load(compiler.machine_code({name: {0: expr}}), [name])[0]
    size = len(columns[0])
    lanes = np.pad(np.array(columns, float), ((0, 0), (0, -size % 16)))
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(int(address))
    function(lanes.ctypes.data, lanes.shape[1], lanes.shape[1], 0)
    return lanes[0, :size]


@pytest.mark.parametrize(
    ("op", "x", "rtol", "atol"),
    [
        ("exp", [*np.linspace(-707, 709.7, 5001), *SPECIAL, -800, 800], 1e-15, 0),
        ("expm1", [*np.linspace(-40, 40, 5001), *np.geomspace(1e-300, 1, 99), *SPECIAL], 2e-15, 0),
        ("log", [*np.geomspace(1e-320, 1e308, 5001), *np.linspace(0.5, 2, 999), *SPECIAL], 1e-15, 0),
        ("log1p", [*np.linspace(-1, 3, 5001), *np.geomspace(1e-300, 1e300, 99), 0, np.inf, np.nan], 1e-15, 0),
        ("sin", np.linspace(-1e5, 1e5, 5001), 0, 1e-15),
        ("cos", np.linspace(-1e5, 1e5, 5001), 0, 1e-15),
        ("lgamma", [*np.geomspace(1e-30, 1e30, 5001), 0, np.inf], 1e-14, 2e-14),
        ("log_ndtr", [*np.linspace(-40, 30, 5001), -1e5, np.inf, -np.inf, np.nan], 1e-12, 0),
    ],
)
def test_functions_match_numpy_over_their_range(op, x, rtol, atol):
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(f"test_{op}", apply(op, row(0)), x), OPERATIONS[op](x), rtol, atol)


def test_powers_match_numpy():
    base, power = (a.ravel() for a in np.meshgrid([-2.5, 0, 0.3, 1, 7], [-3, -0.5, 0, 1.5, 2, 3]))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run("test_pow", row(0) ** row(1), base, power), base**power, 1e-14)
        for i, constant in enumerate((-3, -0.5, 1.5, 5)):
            np.testing.assert_allclose(run(f"test_pow{i}", row(0) ** constant, base), base**constant, 1e-14)


def test_normal_quantiles_reach_the_last_of_32_bits():
    x = np.concatenate([np.tanh(np.linspace(-11.4, 11.4, 5001)), [1 - 2.0**-32]])
    np.testing.assert_allclose(
        run("test_quantile", maths.normal_quantile(row(0)), x), 2**0.5 * special.erfinv(x), 0, 1e-6
    )


def bits(function, key, positions):
    with np.errstate(over="ignore"):
        return function(np.uint64(key), np.asarray(positions, np.uint32)) / 2.0**32


def test_hashed_streams_are_uniform_and_unrelated():
    keys = random.derive_all(np.zeros(1, np.uint64), np.arange(8))
    streams = np.array([bits(random.hashed_bits, key, np.arange(100_000)) for key in keys])
    assert min(stats.kstest(stream, "uniform").pvalue for stream in streams) > 1e-4
    correlations = np.corrcoef(np.vstack([streams[:, 1:], streams[:, :-1]])) - np.eye(16)
    assert np.abs(correlations).max() < 4.5 / np.sqrt(100_000)


def test_scrambled_sobol_points_stay_a_net_and_are_uniform():
    keys = random.derive_all(np.zeros(1, np.uint64), np.arange(2000))
    x, y = (bits(random.scrambled_bits, keys[i], random.sobol_points()[i, :256]) for i in range(2))
    assert (np.histogram2d(x, y, 16, [[0, 1], [0, 1]])[0] == 1).all()
    one_point = [bits(random.scrambled_bits, key, random.sobol_points()[3, 5:6])[0] for key in keys]
    assert stats.kstest(one_point, "uniform").pvalue > 1e-3


@pytest.mark.parametrize(
    ("triple", "cpu", "width", "vector", "scalar"),
    [
        ("x86_64-unknown-linux-gnu", "skylake-avx512", 16, r"vfn?m\w+pd\s.*zmm", r"vfn?m\w+sd"),
        ("x86_64-unknown-linux-gnu", "haswell", 8, r"vfn?m\w+pd\s.*ymm", r"vfn?m\w+sd"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", 4, r"fml[as]\s+v\d+\.2d", r"fmadd\s+d"),
    ],
)
def test_programs_are_vector_code_with_no_calls(triple, cpu, width, vector, scalar):
    programs = {f"p{i}": p for i, p in enumerate(build(cases.saturable().spec, Variant()).table) if p}
    machine = compiler.target_machine(triple, cpu, "")
    assembly = machine.emit_assembly(llvm.parse_assembly(vector_module(programs, width)))
    assert len(re.findall(vector, assembly)) > 20 * len(re.findall(scalar, assembly)) + 100
    assert not re.search(r"\b(callq?|bl)\s", assembly)
