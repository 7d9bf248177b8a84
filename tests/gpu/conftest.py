import copy
from importlib.util import find_spec

import numpy as np
import pytest

from pkfilter.data.timeline import ragged_range
from pkfilter.filters.launch import Launcher
from pkfilter.gpu.card import _card, open_card
from pkfilter.gpu.launch import CudaLauncher


@pytest.fixture
def card():
    """A fresh card, which is the simulator unless NUMBA_ENABLE_CUDASIM=0 asks for a real one."""
    if find_spec("numba_cuda") is None:
        pytest.skip("needs numba-cuda")
    _card.cache_clear()
    yield open_card()
    _card.cache_clear()


def in_any_order(jobs, log_weights):
    """The weights with those of each job's antithetic pairs sorted, since the card draws them in another order."""
    jobs = jobs[(jobs["particles"] == 1) & (jobs["paired"] == 1)]
    counts = jobs["stop"] - jobs["start"]
    owner = np.repeat(np.arange(len(jobs)), counts)
    draws, result = (jobs["draws"] + jobs["start"])[owner] + ragged_range(counts), log_weights.copy()
    result[draws] = log_weights[draws][np.lexsort((log_weights[draws], owner))]
    return result


@pytest.fixture
def compared(card, monkeypatch):
    """Repeats every launch on the CPU and compares what they write. Gives the jobs that ran on the card."""
    on_card, seen = CudaLauncher._run_on_card, []

    def on_both(self, jobs, values, anchors, proposals, out):
        cpu_anchors, cpu_out = copy.deepcopy((anchors, out))
        expected = Launcher.run(self, jobs, values, cpu_anchors, proposals, cpu_out)
        summaries = on_card(self, jobs, values, anchors, proposals, out)
        pairs = [(summaries, expected), *zip(anchors, cpu_anchors, strict=True), (out.lineages, cpu_out.lineages)]
        # A draw that weighs nothing may be so far out that its trace never settles, and then rounding decides it.
        floor = cpu_out.log_weights.max(initial=-np.inf) - 80
        pairs.append(tuple(np.maximum(in_any_order(jobs, each.log_weights), floor) for each in (out, cpu_out)))
        for gpu, cpu in pairs:
            np.testing.assert_allclose(gpu, cpu, rtol=1e-6, atol=1e-7)  # finite differences magnify the rounding
        seen.append(jobs)
        return summaries

    monkeypatch.setattr(CudaLauncher, "_run_on_card", on_both)
    yield seen
    assert seen, "nothing ran on the card"
