"""The predictive distribution of each observation given the subject's earlier ones, over effects and path.

Each truncated record is sampled as a subject of its own. With π₀ the posterior before an observation y and π₁ the one
after it, r = π₁/π₀ = p(y | path) / p(y | past), and for any g

    E₀[g] = E₀[g / (1 + r)] + E₁[g / (1 + r)].

The draws of π₁ reach the far tail where an outlying y lies, which those of π₀ alone would miss.
"""

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from pkfilter.diagnostics.case import Case
from pkfilter.diagnostics.conditioning import condition, with_paths
from pkfilter.diagnostics.rows import take_rows
from pkfilter.filters.grid import Floats
from pkfilter.kernels.random import derive_all, stream, uniforms
from pkfilter.likelihood.sampling import batches
from pkfilter.model.evaluate import evaluate_all
from pkfilter.model.expression import Expr, leaf
from pkfilter.model.functions import truncate_roots
from pkfilter.model.laws import Law
from pkfilter.progress import Progress

_ROWS_AT_ONCE = 200_000


class Stretch(NamedTuple):
    """The observations `first:stop` of a subject, each predicted from those since `start`."""

    subject: int
    start: int
    first: int
    stop: int


def predictive_shares(case: Case, history: int, draws: int) -> Floats:
    """[(below, at, above), observation]: the probabilities of a value below, like and above the one observed."""
    case = with_paths(case)
    ends = np.searchsorted(case.observed, case.table.offsets)
    half, stretches = history // 2, []
    for subject, (begin, end) in enumerate(itertools.pairwise(ends)):
        firsts = [begin, *range(begin + history, end, half)] if end > begin else []
        for first, stop in zip(firsts, [*firsts[1:], end], strict=False):
            stretches.append(Stretch(subject, max(first - half, begin), first, stop))
    essential = _essential_rows(case)
    kept = np.add.reduceat(essential.astype(np.int64), case.table.offsets[:-1])
    load = np.array([(s.stop - s.first + 1) * (kept[s.subject] + s.stop - s.start) for s in stretches])
    shares = np.zeros((3, len(case.observed)))
    with Progress("residuals", "observations", len(case.observed)) as progress:
        for batch in batches(load, most=_ROWS_AT_ONCE):
            _add_shares(case, [stretches[i] for i in batch], essential, draws, shares)
            progress.advance(sum(stretches[i].stop - stretches[i].first for i in batch))
    return shares / shares.sum(axis=0)


def _essential_rows(case: Case) -> np.ndarray:
    """The rows that shape a path: all but the samples on which no covariate and no occasion changes."""
    binding, table = case.binding, case.table
    inputs = np.column_stack([binding.slots, *(binding.covariate(c, filled=False) for c in case.spec.columns)])
    inputs = np.nan_to_num(inputs, nan=np.inf)
    changes = (inputs[1:] != inputs[:-1]).any(axis=1)
    essential = (table.evid != 0) | np.append(changes, False) | np.append(False, changes)
    essential[table.offsets[:-1]] = True
    return essential


def _add_shares(case: Case, stretches: list[Stretch], essential: np.ndarray, draws: int, shares: Floats) -> None:
    table, observed = case.table, case.observed
    records, rows, labels = [], [], []  # a record is given the observations start:cut
    for subject, start, first, stop in stretches:
        own = table.offsets[subject] + np.flatnonzero(essential[table.offsets[subject] : table.offsets[subject + 1]])
        origin = np.searchsorted(observed, table.offsets[subject])
        for cut in range(first, stop + 1):
            records.append((start, first, stop, cut))
            rows.append(np.union1d(own, observed[start : min(cut + 1, stop)]))
            labels.append(f"{table.subjects[subject]} (observations {start - origin + 1} to {cut - origin})")
    starts, firsts, stops, cuts = np.array(records).T
    sizes, source = np.array([len(each) for each in rows]), np.concatenate(rows)
    owner = np.repeat(np.arange(len(sizes)), sizes)
    number = np.where(table.observed[source], np.searchsorted(observed, source), -1)
    given = (number >= starts[owner]) & (number < cuts[owner])
    ahead = (number == cuts[owner]) & (number < stops[owner])
    latest = (number == cuts[owner] - 1) & (number >= firsts[owner])
    truncated = take_rows(table, source, sizes, pd.Index(labels, name="ID"), observed=given)
    found = condition(case.on(truncated), given | ahead)
    log_predictive = np.zeros(len(observed))
    log_predictive[cuts[cuts < stops]] = np.diff(found.logliks)[(cuts < stops)[:-1]]

    lower, upper = case.bounds
    keys = derive_all(np.full(1, stream(case.seed, "residuals"), np.uint64), np.arange(len(observed)))
    for part, paths in found.draws(draws):
        wanted = np.flatnonzero((ahead | latest)[paths.rows])
        wanted = wanted[part.weights[paths.path[wanted]] > 0]
        for i, endpoint in enumerate(case.spec.endpoints):
            entries = wanted[case.endpoint[number[paths.rows[wanted]]] == i]
            at, law = number[paths.rows[entries]], endpoint.law
            features = paths.evaluate([truncate_roots(feature) for feature in law.features], entries)
            log_density, *masses = _masses(law, features, lower[at], upper[at], derive_all(keys[at], entries))
            weights = part.weights[paths.path[entries]] * expit(log_predictive[at] - log_density)
            for total, mass in zip(shares, masses, strict=True):
                total += np.bincount(at, np.nan_to_num(weights * mass), len(total))


def _masses(law: Law, features: list[Floats], lower: Floats, upper: Floats, keys: np.ndarray) -> list[Floats]:
    """Given a path: the observation's log density, and the probabilities below it, at it and above it."""
    censored = lower < upper
    a, b = leaf("lower"), leaf("upper")
    slots = [leaf("feature", i) for i in range(len(features))]

    def between(formula: Expr, low: Floats | float, high: Floats | float) -> Floats:
        known = {a: low, b: high, **dict(zip(slots, features, strict=True))}
        return np.broadcast_to(evaluate_all([formula], known.__getitem__)[0], lower.shape)

    log_density = between(law.log_density(a, slots), lower, upper)
    if not law.censorable:  # it has no distribution function, so each path draws a value
        drawn = law.quantile(uniforms(keys), features)
        return [log_density, drawn < lower, drawn == lower, drawn > lower]
    log_mass = law.log_between(a, b, slots)
    if censored.any():
        log_density = np.where(censored, between(log_mass, lower, upper), log_density)
    if law.discrete:  # the ends of a censoring interval lie outside it
        lower, upper = np.where(censored, np.floor(lower) + 1, lower), np.where(censored, np.ceil(upper) - 1, upper)
    below, above = between(log_mass, -np.inf, lower), between(log_mass, upper, np.inf)
    return [log_density, np.exp(below), np.exp(np.where(censored | law.discrete, log_density, -np.inf)), np.exp(above)]
