import json
import math
import pickle

import numpy as np
import pytest

import pkfilter as pk
from pkfilter.model.evaluate import evaluate
from pkfilter.model.storage import from_plain, to_plain
from pkfilter.model.values import resolve
from tests import cases


def one_state():
    m = pk.Model()
    return m, m.state("x"), m.parameter("k", 1.0)


def finish(m, x, k):
    m.sde(x, -k * x)
    m.observe("y", pk.Normal(x, sd=1))
    return m.spec


@pytest.mark.parametrize(
    ("mistake", "mend"),
    [
        (lambda m, x, k: m.state("z", initial=x), "is a state"),
        (lambda m, x, k: m.dosing(x, lag=x), "is a state"),
        (lambda m, x, k: 1 if k > 0 else 2, "pk.where"),
        (lambda m, x, k: math.exp(k), "pk.exp"),
        (lambda m, x, k: m.sde(x, pk.Model().parameter("k", 1.0)), "another model"),
        (lambda m, x, k: m.spec, "has no equation"),
        (lambda m, x, k: (m.parameter("spare", 1), finish(m, x, k)), "Unused: spare"),
        (lambda m, x, k: (m.effect("spare", 1), finish(m, x, k)), "Unused: eta_spare"),
        (lambda m, x, k: m.parameter("k", 2), "already has"),
        (lambda m, x, k: m.parameter("p", -1, lower=0), "at least 0"),
        (lambda m, x, k: m.lognormal("v", 0, sd=1), "above 0"),
        (lambda m, x, k: pk.StudentT(df=2), "above 2"),
        (lambda m, x, k: m.effect("e", 1, pk.StudentT(df=m.covariate("WT"))), "is a covariate"),
        (lambda m, x, k: m.subgroups({"a": 0.5, "b": 0.6}), "add up to 1.1"),
        (lambda m, x, k: m.effects(dict.fromkeys("abc", 1), corr=-0.9), "positive definite"),
        (lambda m, x, k: m.observe("y", x), "takes a law"),
        (lambda m, x, k: m.state("z", initial=pk.Poisson(1)), "Normal, LogNormal or StudentT"),
        (lambda m, x, k: [m.state(f"s{i}") for i in range(50)], "at most 40"),
    ],
)
def test_meaningless_models_are_refused_with_the_mend(mistake, mend):
    with pytest.raises(pk.ModelError, match=mend):
        mistake(*one_state())


def test_a_refused_call_leaves_the_model_as_it_was():
    m, x, k = one_state()
    with pytest.raises(pk.ModelError):
        m.lognormal("v", 1, sd=-1)
    assert finish(m, x, k).names == ["k"]


def test_names_follow_the_interface():
    m = pk.Model()
    a, b = m.effects({"a": 0.1, "b": 0.2}, corr=0.3)
    c = m.effect("a", 0.1, per="OCC")
    poor, _ = m.subgroups({"poor": 0.25, "rest": 0.75})
    m.observe("y", pk.Normal(a + b + c + poor, sd=1))
    assert m.spec.names == ["omega_a", "omega_b", "corr_a_b", "omega_a_OCC", "share_poor", "share_rest"]
    assert m.spec.effect_names == ["eta_a", "eta_b", "eta_a_OCC"]
    assert resolve(m.spec, {"share_poor": 0.4})[-1] == pytest.approx(0.6)


def test_the_printed_model_lists_every_level():
    text = str(cases.saturable())
    for part in ("Population parameters", "eta_ka: normal", "d gut = (-ka_i*gut) dt", "dW_central", "conc ~ Normal"):
        assert part in text


def test_a_model_survives_as_plain_data():
    spec = cases.saturable().spec
    for copy in (from_plain(json.loads(json.dumps(to_plain(spec)))), pickle.loads(pickle.dumps(spec))):
        assert copy.parameters == spec.parameters
        assert all(a is b for a, b in zip(copy.expressions, spec.expressions, strict=True))


def test_names_are_never_code():
    name = '"); __import__("os").abort() #\n'
    m = pk.Model()
    x = m.state(name, initial=2)
    m.sde(x, -m.parameter(name, 0.5) * x * x)
    m.observe(name, pk.Normal(x, sd=1))
    assert pk.predict(m, pk.Design([1])).PRED[0] == pytest.approx(1, rel=1e-7)


def test_expressions_mean_what_numpy_means():
    t = np.linspace(0.1, 0.9, 5)
    time = pk.Model().time
    expr = pk.where((time > 0.3) & ~(time >= 0.8), pk.logit(time), np.float64(2) ** -time) + pk.minimum(time, 0.5)
    expected = np.where((t > 0.3) & (t < 0.8), np.log(t / (1 - t)), 2**-t) + np.minimum(t, 0.5)
    np.testing.assert_allclose(evaluate(expr, lambda _: t), expected)
