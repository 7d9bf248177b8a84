"""Compiles a model's kernel for an H100 as a launch would, with no card, and writes its PTX and its machine code."""

import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

import pkfilter as pk
from pkfilter.filters.grid import even_grid
from pkfilter.filters.launch import NO_ANCHORS, NO_OUTPUT, NO_PROPOSALS
from pkfilter.gpu.kernel import compile_kernel
from pkfilter.gpu.launch import CudaLauncher
from pkfilter.gpu.packing import kinds_of
from pkfilter.likelihood.problem import Options, Problem
from pkfilter.model.spec import as_spec
from tests import cases

H100 = SimpleNamespace(compute_capability=(9, 0))

name, folder = sys.argv[1], Path(sys.argv[2])
model = getattr(cases, name)()
data = cases.events({"TIME": 0, "AMT": 320}, {"TIME": 1, "DV": 5.0})
problem = Problem(as_spec(model), pk.read_data(data), Options())
launcher = CudaLauncher(problem.compiled, even_grid(problem.timeline, problem.compiled.layout, 1e-6), 1)
jobs = launcher.jobs(problem.subject)
sent, own = launcher.groups(jobs, launcher.pieces(jobs), np.zeros((1, 1)), NO_ANCHORS, NO_PROPOSALS, NO_OUTPUT)
with (
    mock.patch("numba.cuda.dispatcher.get_current_device", lambda: H100),
    mock.patch("numba.cuda.codegen.CUDACodeLibrary._ensure_cc", lambda self, cc: H100.compute_capability),
    mock.patch("numba.cuda.codegen.JITCUDACodegen.magic_tuple", lambda self: "no card"),
    mock.patch("numba.cuda.dispatcher._Kernel.bind", lambda self: self.library.get_cubin()),  # and do not load it
):
    dispatcher = compile_kernel(problem.compiled, tuple(map(kinds_of, [launcher.course, *sent, *own])))
    (kernel,) = dispatcher.overloads.values()
    (folder / "kernel.ptx").write_text(kernel.inspect_asm(H100.compute_capability))
    (folder / "kernel.cubin").write_bytes(bytes(kernel.library.get_cubin().code))
print("loaded" if dispatcher.stats.cache_hits else "compiled")
