"""How many draws each task should get, for the total to reach a variance at least cost."""

from typing import Any

import numpy as np

from pkfilter.data.binding import Indices
from pkfilter.filters.grid import Floats
from pkfilter.filters.records import SLOTS
from pkfilter.kernels.random import SOBOL_POINTS
from pkfilter.likelihood.problem import MAX_DRAWS, Problem
from pkfilter.likelihood.sampling import Sampler
from pkfilter.likelihood.tuning import Tuned

_LEAST_SIZE, LEAST_DRAWS = 32, 256
_MOST_WORK = 4e10  # lane-steps, some minutes' worth, for 25 subjects at the default error; in proportion beyond


def forecast(tuned: Tuned) -> Floats:
    """Draws × variance in the smallest replicates. Antithetic Sobol points have a fraction of independent ones'."""
    return np.where(tuned.sampler.particles == 1, 0.25, 1.0) * tuned.residual


def evenness(sampler: Sampler, size: Any) -> Floats:
    """The further factor on that in replicates of `size`: typical of smooth weights."""
    return np.where(sampler.particles == 1, np.clip(size / _LEAST_SIZE, 1, 32) ** -0.25, 1.0)


def least_replicates(problem: Problem) -> int:
    """Few subjects need more each, for the error of the total to be well estimated."""
    return 4 if len(problem.informative) >= 8 else 8 if len(problem.informative) >= 4 else 16


def allocate(sampler: Sampler, per_draw: Floats, variance: float) -> Indices:
    """The draws that give the total `variance` at least cost."""
    cost, factor = sampler.cost(), np.ones(len(per_draw))
    for _ in range(2):
        draws = np.sqrt(factor * per_draw / cost) * np.sqrt(factor * per_draw * cost).sum() / variance
        factor = evenness(sampler, draws / least_replicates(sampler.modes.problem) / 1.5)
    return affordable(sampler, draws)


def first_draws(sampler: Sampler, per_draw: Floats, variance: float) -> Indices:
    """The draws planned from the pilot, if they are few. Else a small round first measures the need."""
    draws = allocate(sampler, per_draw, variance)
    return draws if (draws * sampler.particles).mean() <= 16 * LEAST_DRAWS else np.ones_like(draws)


def affordable(sampler: Sampler, draws: Any) -> Indices:
    problem = sampler.modes.problem
    budget = _MOST_WORK * max(1.0, len(draws) / 25) * max(1.0, (problem.default_target / problem.target) ** 2)
    share = min(1.0, budget / max(float(draws @ sampler.cost()), 1))
    return np.clip(np.ceil(draws * share), 1, MAX_DRAWS).astype(np.int64)


def replicate_sizes(sampler: Sampler, wanted: Indices, draws_effects: np.ndarray) -> Indices:
    """The largest that leave enough replicates. A resampled filter needs one draw for each slot of its proposal."""
    size = 2 ** np.floor(np.log2(np.maximum(wanted / least_replicates(sampler.modes.problem), 1)))
    size = np.clip(size, _LEAST_SIZE, 2 * SOBOL_POINTS).astype(np.int64)
    return np.where(sampler.particles == 1, size, np.where(draws_effects, SLOTS, 1))
