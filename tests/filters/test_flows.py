"""The drift step against SciPy's stiff solver."""

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp

import pkfilter as pk
from pkfilter.kernels.flows import Rosenbrock
from pkfilter.model.evaluate import evaluate_all
from pkfilter.model.expression import TIME, as_expr, leaf
from tests import cases

TIMES = [0.01, 0.5, 3, 20, 100]


def target_mediated(x, t, lib):
    drug, target, bound = x
    binding = 500 * drug * target - 2 * bound
    return [-0.05 * drug - binding, 0.3 - 0.1 * target - binding, binding - 0.2 * bound]


SYSTEMS = {
    "target-mediated": (target_mediated, [100, 3, 0]),
    "absorption 10,000 times faster": (lambda x, t, lib: [1e3 * x[1] - 0.1 * x[0], -1e3 * x[1]], [0, 100]),
    "the same, saturable": (lambda x, t, lib: [1e3 * x[1] - x[0] / (5 + x[0]), -1e3 * x[1]], [0, 100]),
    "equal rates": (lambda x, t, lib: [0.2 * (b - a) for a, b in zip(x, [*x[1:], 0], strict=True)], [0] * 7 + [100]),
    "fifteen states": (
        lambda x, t, lib: [0.2 * (b - a) for a, b in zip(x, [*x[1:], 0], strict=True)],
        [1] * 14 + [100],
    ),
    "circadian": (lambda x, t, lib: [1 + lib.sin(t / 2) - 0.2 * x[0]], [0]),
    "a short pulse": (lambda x, t, lib: [lib.where((t > 10) & (t < 10.1), 50, 0) - 0.02 * x[0]], [1]),
    "a Hill term from zero": (
        lambda x, t, lib: [1 - x[0] * (1 + x[1] ** 0.7), 0.1 * (x[2] - x[1]), -0.3 * x[2]],
        [1, 0, 9],
    ),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_predictions_match_a_stiff_solver(name):
    drift, start = SYSTEMS[name]
    m = pk.Model()
    states = [m.state(f"x{i}", initial=value) for i, value in enumerate(start)]
    for state, slope in zip(states, drift(states, m.time, pk), strict=True):
        m.sde(state, slope)
    m.observe("y", pk.Normal(states[0], sd=1))
    longest = 0.05 if name == "a short pulse" else np.inf
    exact = solve_ivp(
        lambda t, x: drift(np.maximum(x, 0), t, np),
        (0, 100),
        start,
        "LSODA",
        TIMES,
        rtol=1e-11,
        atol=1e-13,
        max_step=longest,
    )
    np.testing.assert_allclose(pk.predict(m, pk.Design(TIMES)).PRED, exact.y[0], rtol=1e-6, atol=1e-9)


def test_a_long_step_never_lands_on_the_negative_root_of_fast_binding():
    m = pk.Model()
    drug, target, bound = m.state("drug", 320), m.state("target", m.covariate("BASELINE")), m.state("bound")
    binding = 20 * drug * target - 2 * bound
    m.sde(drug, -0.08 * drug - binding)
    m.sde(target, 0.1 * (m.covariate("BASELINE") - target) - binding)
    m.sde(bound, binding - 0.02 * bound)
    m.observe("total", pk.LogNormal(drug + bound, sd=1))
    baselines = np.linspace(100, 140, 4000)
    frame = pd.DataFrame({"ID": np.arange(4000), "TIME": 0.125, "DV": 320, "BASELINE": baselines})
    at_its_median = -np.log(320 * np.sqrt(2 * np.pi))  # under 1% of the drug has gone
    np.testing.assert_allclose(pk.loglik(m, frame).subjects.loglik, at_its_median, atol=1e-4)


@pytest.mark.parametrize("eta", [20, 60])
def test_absorption_far_in_a_tail_is_a_bolus(eta):
    given = {"eta_ka": eta, "eta_cl": 0, "eta_v": 0}
    frame = pk.simulate(cases.additive_theophylline(), pk.Design([1, 24], pk.Dose(320)), {"sigma": 0}, given=given)
    np.testing.assert_allclose(frame.IPRED[1:], 16 * np.exp([-0.1, -2.4]), rtol=1e-8)


def test_a_rosenbrock_step_has_order_four():
    x = leaf("state", "x")
    stepper = Rosenbrock([x], [-x * x * pk.cos(TIME)], [1.0])

    def error(h):
        new = stepper.step([as_expr(1)], [as_expr(0)], as_expr(0.3), as_expr(h))[0]
        return evaluate_all(new, None)[0] - 1 / (1 + np.sin(0.3 + h) - np.sin(0.3))

    assert np.log2(error(0.02) / error(0.01)) == pytest.approx(5, abs=0.2)


def test_a_blow_up_is_an_error_and_not_a_zero_weight():
    m = pk.Model()
    x = m.state("x", initial=1)
    m.sde(x, m.lognormal("k", 0.8, sd=0.3) * x * x)
    m.observe("y", pk.Normal(x, sd=50))
    with pytest.raises(pk.ModelError, match=r"subject 1 at time 1 .*blew up"):
        pk.loglik(m, pk.Design([1]).to_frame().assign(DV=5.0, MDV=0))
