"""The instructions that a card gets, compiled for the CPU, where they are fast enough for whole fits and studies.

The simulator supplies the memory and the streams, and a loop takes the place of the grid of threads.
"""

import contextlib
import threading
from functools import cache

import numba
import numpy as np
import pandas as pd
import pytest
from numba.extending import intrinsic

import pkfilter as pk
from pkfilter.gpu import launch
from pkfilter.kernels.linking import OPTIONS
from tests.cases import TIMES, geometric

DESIGN = pk.Design([1, 2, 4, 8], pk.Dose(10), 12)
GUIDED = {"filter": "guided", "seed": 1}  # it shares its programs with the bootstrap filter, which saves a compilation


class Loop:
    def __init__(self, compiled, kinds):
        from pkfilter.gpu.instructions import compile_piece

        run_piece = compile_piece(compiled, kinds, numba.njit(**OPTIONS), intrinsic)

        @numba.njit(**OPTIONS)
        def run_pieces(first, last, resident, exchange, scratch, per_warp, places):
            for thread in range(last - first):
                run_piece(thread, first + thread, resident, exchange, scratch, per_warp, places)

        self.run_pieces, self.callers = run_pieces, set()

    def __getitem__(self, configuration):
        def launch(first, last, resident, exchange, scratch, per_warp, places):
            assert configuration[0] * configuration[1] >= last - first
            assert -(-(last - first) // 32) * per_warp <= scratch.size
            self.callers.add(threading.get_ident())
            self.run_pieces(first, last, resident._ary, exchange._ary, scratch._ary, per_warp, places)

        return launch


loop_of = cache(Loop)


@pytest.fixture(autouse=True)
def loops(card, monkeypatch):
    if not card.is_simulated:
        pytest.skip("needs the simulator's memory")
    used = set()
    monkeypatch.setattr(card, "kernel", lambda *key: used.add(loop := loop_of(*key)) or loop)
    monkeypatch.setattr(card, "_turn", contextlib.nullcontext())
    monkeypatch.setattr(launch, "_FEWEST_SEARCHES", 0)
    monkeypatch.setattr(launch, "_THREADS", 256)
    yield used
    assert used, "nothing ran on the card"


@pytest.fixture(scope="module")
def data():
    return pk.simulate(geometric(), DESIGN, seed=2)


@pytest.mark.parametrize("filter", ["guided", "bootstrap"])
def test_a_likelihood_agrees(compared, data, filter):
    cpu, gpu = (pk.loglik(geometric(), data, filter=filter, mcse=0.2, seed=1, device=d) for d in ("cpu", "cuda"))
    assert abs(gpu.value - cpu.value) < 4 * np.hypot(cpu.mcse, gpu.mcse) < 1.5


def test_a_guided_fit_agrees(compared, data):
    cpu, gpu = (pk.fit(geometric(), data, device=device, **GUIDED) for device in ("cpu", "cuda"))
    assert gpu.converged and (abs(gpu.params - cpu.params) < 0.1 * cpu.se).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_bootstrap_fit_replays_its_lineages(compared, data):
    options = {"filter": "bootstrap", "particles": 64, "draws": 32, "dt": 1, "seed": 1}
    cpu, gpu = (pk.fit(geometric(), data, device=device, **options).loglik for device in ("cpu", "cuda"))
    assert any(jobs["replay"].any() for jobs in compared)
    assert abs(gpu.value - cpu.value) < 4 * np.hypot(cpu.mcse, gpu.mcse)


def test_the_information_agrees(compared):
    cpu, gpu = (
        pk.information(geometric(), DESIGN, simulations=200, device=d, **GUIDED).matrix for d in ("cpu", "cuda")
    )
    error = np.sqrt(np.outer(np.diag(cpu), np.diag(cpu)) / 200)  # the least that a mean of products of scores has
    assert (abs(gpu - cpu) < error).all(axis=None)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_model_with_many_features_agrees(compared):
    """Adaptive drift steps, a random lag, a steady state, Student-t effects and censoring."""
    m = pk.Model()
    depot, body = m.state("gut"), m.state("central")
    ka, level = m.parameter("ka", 1.5, lower=0) * pk.exp(m.effect("ka", 0.3, pk.StudentT(df=4))), body / 32
    m.sde(depot, -ka * depot)
    m.sde(body, ka * depot - m.lognormal("vmax", 40, sd=0.1) * level / (4 + level), 0.1 * body)
    m.dosing(depot, lag=m.lognormal("lag", 0.1, sd=0.2))
    m.observe("conc", pk.Normal(level, sd=m.parameter("sd", 0.3, lower=0)))
    data = pk.simulate(m, pk.Design(TIMES, pk.Dose(320), 3), seed=1)
    data = data.assign(SS=data["EVID"], II=24 * data["EVID"], CENS=1 * (data["DV"] < 1), DV=data["DV"].clip(lower=1))
    cpu, gpu = (pk.loglik(m, data, draws=512, dt=1, device=device, **GUIDED) for device in ("cpu", "cuda"))
    assert data["CENS"].any() and abs(gpu.value - cpu.value) < 4 * np.hypot(cpu.mcse, gpu.mcse)


def test_a_study_shares_the_card_between_threads(card, loops):
    def run(**options):
        return pk.study(geometric(), DESIGN, replicates=2, null={}, **GUIDED, **options).estimates

    together = run(device="cuda")
    assert len(card._idle) > 1 and len(next(iter(loops)).callers) > 1
    pd.testing.assert_frame_equal(run(device="cuda", workers=1), together, check_exact=True)
    pd.testing.assert_frame_equal(run(workers=1), together, rtol=1e-2)
