"""The card draws the same numbers as the CPU, so on the simulator each launch agrees with it to rounding."""

import numpy as np
import pytest

import pkfilter as pk
from pkfilter.gpu import card as card_module
from pkfilter.gpu import launch
from tests.cases import events, geometric, saturable

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def small_study():
    return pk.simulate(geometric(), pk.Design([1, 3], pk.Dose(10), 2), seed=1)


def agree(model, data, **options):
    cpu, gpu = (pk.loglik(model, data, seed=1, device=device, **options) for device in ("cpu", "cuda"))
    return abs(gpu.value - cpu.value) < 4 * np.hypot(cpu.mcse, gpu.mcse)


@pytest.mark.parametrize(
    "options",
    [
        {"filter": "guided", "draws": 64},
        {"filter": "guided", "draws": 16, "particles": 5},
        {"filter": "bootstrap", "draws": 16, "particles": 8},
        {"filter": "bootstrap", "draws": 16, "particles": 8, "scheme": "euler"},
    ],
    ids=str,
)
def test_the_filters_agree_with_the_cpu(compared, options):
    assert agree(geometric(), small_study(), dt=1, **options)


def test_a_kalman_filter_with_a_steady_state_and_an_infusion_agrees(compared):
    doses = [{"TIME": 0, "AMT": 100, "SS": 1, "II": 12}, {"TIME": 1, "AMT": 50, "RATE": 25}]
    data = events(*doses, {"TIME": 2, "DV": 5.0}, {"TIME": 6, "DV": 4.0})
    m = pk.Model()
    amount = m.state("amount")
    m.sde(amount, -m.lognormal("k", 0.1, sd=0.3) * amount, m.parameter("sigma", 2, lower=0))
    m.observe("conc", pk.Normal(amount / 30, sd=m.parameter("sd", 0.5, lower=0)))
    assert agree(m, data, draws=64)


def test_mode_searches_agree(compared, monkeypatch):
    monkeypatch.setattr(launch, "_FEWEST_SEARCHES", 0)
    data = events({"TIME": 0, "AMT": 320}, {"TIME": 1, "DV": 6.0}, {"TIME": 4, "DV": 7.0})
    assert agree(saturable(), data, dt=2, draws=256)
    assert any(jobs["iterations"].any() for jobs in compared)


def test_a_result_depends_neither_on_memory_nor_on_what_scratch_held(card, monkeypatch):
    def value():
        return pk.loglik(
            geometric(), small_study(), seed=1, device="cuda", filter="bootstrap", draws=32, particles=4, dt=1
        ).value

    roomy, reserve = value(), card_module.Workspace.reserve_scratch

    def one_dirty_warp(self, warps, per_warp):
        reserve(self, 1, per_warp)
        self.scratch.copy_to_device(np.full(self.scratch.size, 255, np.uint8))
        return 1

    monkeypatch.setattr(card_module.Workspace, "reserve_scratch", one_dirty_warp)
    assert value() == roomy
    monkeypatch.setattr(launch, "_THREADS", 8)  # longer pieces
    assert value() == roomy


def test_scratch_keeps_within_the_free_memory(card, monkeypatch):
    context = card.cuda.current_context()
    memory = context.get_memory_info()._replace(free=2**22)
    monkeypatch.setattr(type(context), "get_memory_info", lambda self: memory)
    with card.workspace() as space:
        assert space.reserve_scratch(1000, 2**16) == 16
        scratch = space.scratch
        assert space.reserve_scratch(1000, 2**15) == 32 and space.scratch is scratch
        with pytest.raises(MemoryError, match="4 MiB free"):
            space.reserve_scratch(1, 2**23)


def test_the_data_are_sent_once(card, monkeypatch):
    sent, send = [], card.cuda.to_device
    monkeypatch.setattr(card.cuda, "to_device", lambda *args: sent.append(1) or send(*args))
    launches, run = [], launch.CudaLauncher._run_on_card
    monkeypatch.setattr(launch.CudaLauncher, "_run_on_card", lambda *args: launches.append(args[0].grid) or run(*args))
    pk.loglik(geometric(), small_study(), seed=1, device="cuda", draws=32, dt=1)
    assert len(sent) == len(set(launches)) < len(launches)


def test_a_draw_too_long_for_a_thread_runs_on_the_cpu(card, monkeypatch):
    data = events(
        {"TIME": 0, "AMT": 10},
        {"TIME": 1, "DV": 8.0},
        {"ID": 2, "TIME": 0, "AMT": 10},
        {"ID": 2, "TIME": 40, "DV": 0.01},
    )
    subjects, run = set(), launch.CudaLauncher._run_on_card
    monkeypatch.setattr(launch, "_LONGEST_DRAW", 40)
    monkeypatch.setattr(launch.CudaLauncher, "_run_on_card", lambda *a: subjects.update(a[1]["subject"]) or run(*a))
    assert agree(geometric(), data, filter="bootstrap", draws=16, particles=4, dt=1)
    assert subjects == {0}
