"""The Numba kernels, as they are linked into the one function that Python calls."""

import platform
import re

import numba
import numpy as np
import pytest

import pkfilter as pk
from pkfilter.filters import entry
from pkfilter.kernels.linking import OPTIONS, kernel
from pkfilter.kernels.views import viewed
from tests import cases


@kernel
def trace_of(matrices, index):
    matrix, total = matrices[index], 0.0
    for i in range(len(matrix)):
        matrices[index, i, matrix.shape[1] - 1] = i
        total += matrix[i, i]
    return total


def test_a_kernel_does_to_a_view_what_it_does_to_an_array():
    ours, theirs = np.arange(24.0).reshape(2, 3, 4), np.arange(24.0).reshape(2, 3, 4)
    assert numba.njit(**OPTIONS)(lambda array: trace_of(viewed(array), 1))(ours) == trace_of(theirs, 1) == 51
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="reads x86 assembly")
def test_the_hot_loops_over_lanes_are_vector_code():
    pk.loglik(cases.saturable(), cases.saturable_study(1))
    (signature,) = entry.compiled_entry(()).signatures
    assembly = numba.njit(signature, **OPTIONS)(entry.run_jobs).inspect_asm(signature)
    bodies = re.findall(r"^(_ZN8pkfilter\w+):(.*?)^\.Lfunc_end", assembly, re.M | re.S)
    for name, instruction in {
        "add_row": "(fmadd...|mul)pd",
        "draw_normals": "pmul",
        "open_bridge": "divpd",
        "turn": "mulpd",
        "weigh": "mulpd",
        "propose": "divpd",
        "sample": "divpd",
    }.items():
        (body,) = (text for symbol, text in bodies if f"{len(name)}{name}B" in symbol)
        assert re.search(instruction, body), name
