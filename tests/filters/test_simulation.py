import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pkfilter as pk
from tests import cases

N = 40_000


def assert_mean(values, expected):
    values = np.asarray(values)
    assert abs(values.mean() - expected) < 4 * values.std() / np.sqrt(len(values)), (values.mean(), expected)


def assert_moments(values, mean, variance):
    assert_mean(values, mean)
    assert_mean((values - mean) ** 2, variance)


def path_model(drift, diffusion, initial=0):
    m = pk.Model()
    x = m.state("x", initial)
    m.sde(x, drift(x), diffusion(x))
    m.observe("y", pk.Normal(x, sd=0))
    return m


def values_at(m, time, doses=(), **options):
    frame = pk.simulate(m, pk.Design([time], doses), replicates=N, seed=1, **options)
    return frame.DV[frame.EVID == 0].to_numpy()


def test_a_given_effect_gives_the_conditional_law():
    m = pk.Model()
    z = m.state("z", initial=1)
    m.sde(z, -m.lognormal("k", 0.5, sd=0.2) * z, 0.1)
    m.observe("y", pk.Normal(z, sd=0.05**0.5))
    assert_moments(values_at(m, 1, given={"eta_k": 0.2}), 0.543, 0.05577)
    assert pk.simulate(m, pk.Design([1]), {"k": 5}, given={"eta_k": 0.1}).k[0] == pytest.approx(5.526, abs=5e-4)


def test_a_shared_effect_and_path_make_samples_covary():
    m = pk.Model()
    z = m.state("z")
    m.sde(z, 1 + m.effect("slope", 0.5), 0.2)
    m.observe("y", pk.Normal(z, sd=0.1))
    y = pk.simulate(m, pk.Design([1, 2], subjects=N), seed=1).DV.to_numpy().reshape(-1, 2)
    assert_mean((y[:, 0] - 1) * (y[:, 1] - 2), 0.54)


def test_additive_noise_goes_negative():
    x = values_at(path_model(lambda x: -40 * x, lambda x: 3, 1), 50)
    assert_moments(x, 0, 9 / 80)


def test_proportional_noise_is_ito():
    assert_moments(np.log(values_at(path_model(lambda x: -0.3 * x, lambda x: 0.8 * x, 1), 2)), -1.24, 1.28)


def test_root_noise_stops_at_zero_and_keeps_its_moments():
    x = values_at(path_model(lambda x: -0.5 * x, lambda x: pk.sqrt(2 * x), 3), 2)
    decay = np.exp(-1)
    assert x.min() == 0
    assert_moments(x, 3 * decay, 3 * 2 / 0.5 * decay * (1 - decay))
    assert_mean(x < 0.05, stats.ncx2(1e-9, 3 * decay / (1 - decay)).cdf(0.05 / (1 - decay)))


def test_any_other_diffusion_is_ito_too():
    """d x = √(1 + x²) dW has E x² = exp(t) − 1."""
    assert_moments(values_at(path_model(lambda x: 0, lambda x: pk.sqrt(1 + x * x)), 0.5), 0, np.expm1(0.5))


def test_a_shared_motion_conserves_mass():
    m = pk.Model()
    a, b = m.state("a", 9), m.state("b", 1)
    m.sde(a, -a, {"flow": -pk.sqrt(a)})
    m.sde(b, a, {"flow": pk.sqrt(a)})
    m.observe("y", pk.Normal(a, sd=1))
    frame = pk.simulate(m, pk.Design([1], subjects=200), seed=1)
    assert frame.a.std() > 1
    np.testing.assert_allclose(frame.a + frame.b, 10)


def test_a_wandering_rate_has_the_right_integral():
    m = pk.Model()
    total, wander = m.state("total"), m.state("wander")
    m.sde(total, pk.exp(wander))
    m.sde(wander, -wander, 1.5)
    m.observe("y", pk.Normal(total, sd=0))
    t = np.linspace(0, 3, 3001)
    assert_mean(values_at(m, 3), 3 * np.exp(1.5**2 / 4 * -np.expm1(-2 * t)).mean())


def test_steady_state_is_a_distribution():
    x = values_at(path_model(lambda x: -0.05 * x, lambda x: 2), 1, pk.Dose(100, every=12, steady_state=True))
    assert_moments(x, 100 * np.exp(-0.05) / -np.expm1(-0.6), 40)


def test_euler_steps_have_eulers_moments():
    x = values_at(path_model(lambda x: -x, lambda x: 1, 4), 1, scheme="euler", dt=0.5)
    assert_moments(x, 1, 0.5 * 1.25)


@pytest.mark.parametrize(
    ("law", "exact"),
    [
        (pk.Normal(1, sd=2), stats.norm(1, 2)),
        (pk.LogNormal(2, sd=0.5), stats.lognorm(0.5, scale=2)),
        (pk.StudentT(1, sd=1, df=4), stats.t(4, 1, 0.5**0.5)),
    ],
)
def test_random_initial_states(law, exact):
    assert stats.kstest(values_at(path_model(lambda x: 0, lambda x: 0, law), 1), exact.cdf).pvalue > 1e-3


def effects_frame(declare, **options):
    m = pk.Model()
    m.observe("y", pk.Normal(sum(declare(m)), sd=1))
    return pk.simulate(m, pk.Design([1], subjects=N), seed=2, **options)


def test_student_effects_are_variance_matched_and_share_their_scale():
    law = pk.StudentT(df=4)
    frame = effects_frame(lambda m: [*m.effects({"a": 0.7, "b": 1, "c": 1}, None, law), m.effect("d", 1, law)])
    assert stats.kstest(frame.eta_a, stats.t(4, scale=0.495).cdf).pvalue > 1e-3
    assert_mean(frame.eta_b.abs() > 3, 0.0132)
    assert stats.spearmanr(frame.eta_b.abs(), frame.eta_c.abs())[0] > 0.1
    assert abs(stats.spearmanr(frame.eta_b.abs(), frame.eta_d.abs())[0]) < 4 / np.sqrt(N)


def test_a_held_effect_moves_those_correlated_with_it():
    frame = effects_frame(lambda m: m.effects({"a": 0.5, "b": 2}, corr=0.6), given={"eta_a": 1})
    np.testing.assert_allclose(frame.eta_a, 1)
    assert_moments(frame.eta_b, 2.4, 4 * 0.64)


def test_subgroups_have_their_shares():
    assert_mean(effects_frame(lambda m: m.subgroups({"rare": 0.2, "usual": 0.8})[:1]).rare, 0.2)


def test_each_occasion_has_its_own_effect_and_the_state_carries_on():
    m = pk.Model()
    x = m.state("x")
    m.sde(x, m.effect("slope", 1, per="OCC"))
    m.observe("y", pk.Normal(x, sd=0))
    frame = pk.simulate(m, pd.DataFrame({"ID": 1, "TIME": [1, 3, 7], "OCC": [1, 2, 2]}), seed=1)
    first, second, _ = frame.eta_slope_OCC
    assert first != second
    np.testing.assert_allclose(frame.DV, [first, 3 * first, 3 * first + 4 * second])


def test_the_assay_censors_and_the_result_reads_back():
    m = pk.Model()
    amount, rate = m.state("amount"), m.state("rate", initial=0.3)
    m.sde(amount, -rate * amount)
    m.sde(rate, 0)
    m.observe("y", pk.Normal(amount, sd=1), lloq=5)
    frame = pk.simulate(m, pk.Design([1, 10], pk.Dose(100), 50), replicates=2, seed=1)
    table = pk.read_data(frame)
    assert (table.n_subjects, table.n_doses, table.rate.any()) == (100, 100, False)
    assert 20 < frame.CENS.sum() < 80
    assert (frame.DV[frame.CENS == 1] == 5).all()


def test_a_subject_depends_on_the_seed_and_its_id_alone():
    design = pk.Design(cases.TIMES, pk.Dose(320), 6).to_frame()
    whole = pk.simulate(cases.saturable(), design, seed=3, threads=1)
    part = pk.simulate(cases.saturable(), design[design.ID == 4], seed=3, threads=2)
    np.testing.assert_array_equal(part.DV, whole.DV[whole.ID == 4])
    unseeded = pk.simulate(cases.saturable(), design)
    pd.testing.assert_frame_equal(unseeded, pk.simulate(cases.saturable(), design, seed=unseeded.attrs["seed"]))
