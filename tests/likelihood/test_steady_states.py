"""Steady states of saturable elimination, against long runs of single doses."""

import numpy as np
import pandas as pd
import pytest

import pkfilter as pk


def saturable(sigma):
    m = pk.Model()
    x = m.state("x")
    m.sde(x, -m.lognormal("vmax", 20, sd=0.3) * x / (130 + x), sigma * x)
    m.observe("y", pk.LogNormal(x / 32, sd=0.1))
    return m


def subjects(levels, earlier_doses=None):
    """150 mg every 12 h, with samples 2 and 11 h after the last. The earlier doses are SS = 1 unless counted."""
    start = 12 * (earlier_doses or 0)
    dose = {"TIME": 0, "AMT": 150, "II": 12} | ({"ADDL": earlier_doses} if earlier_doses else {"SS": 1})
    rows = [
        {"ID": i + 1, **row}
        for i, values in enumerate(levels)
        for row in (dose, *({"TIME": start + t, "DV": y} for t, y in zip((2, 11), values, strict=True)))
    ]
    return pd.DataFrame(rows)


def test_without_noise_the_laplace_value_is_that_of_many_doses():
    """The search for the periodic point must be smooth in the effects, or their curvature is noise."""
    m, levels = saturable(0), [(5, 2), (9, 6), (20, 17), (3.5, 0.5)]
    steady, long = (pk.loglik(m, subjects(levels, n), effects="laplace").subjects.loglik for n in (None, 600))
    np.testing.assert_allclose(steady, long, atol=0.005)


def test_toxic_levels_under_noise():
    """Noise explains such levels by long excursions, and some draws have no steady state without it."""
    m, levels = saturable(0.15), [(80, 100), (25, 14), (5, 2)]
    steady = pk.loglik(m, subjects(levels), seed=1).subjects
    long = pk.loglik(m, subjects(levels, 120), filter="bootstrap", dt=2, particles=256, draws=512, seed=1).subjects
    assert (abs(steady.loglik - long.loglik) < 4 * np.hypot(steady.mcse, long.mcse) + 0.02).all()


def test_a_random_walk_has_no_steady_state():
    m = pk.Model()
    x, walk = m.state("x"), m.state("walk")
    m.sde(walk, 0, 0.1)
    m.sde(x, -0.1 * pk.exp(walk) * x)
    m.observe("y", pk.LogNormal(x / 32, sd=0.1))
    with pytest.raises(pk.ModelError, match="does not return to a level"):
        pk.loglik(m, subjects([(5, 2)]))
