"""Random subjects: their subgroups and the standard normal numbers behind their effects."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri, ndtri

from pkfilter.data.binding import Binding, Indices
from pkfilter.errors import ModelError
from pkfilter.filters.grid import Floats
from pkfilter.filters.paths import subgroup_shares, subgroup_table
from pkfilter.kernels.random import derive_all, stream, uniforms
from pkfilter.model import student
from pkfilter.model.evaluate import evaluate
from pkfilter.model.expression import as_expr, leaf
from pkfilter.model.spec import Block, Spec
from pkfilter.model.values import correlation_matrix, number


def check_given(spec: Spec, given: Mapping[str, float] | None) -> dict[str, float]:
    known = spec.effect_names + spec.subgroup_names
    for name in given or ():
        if name not in known:
            raise ModelError(f"given holds effects and subgroups, but {name!r} is not one of: {', '.join(known)}.")
    return {name: number(value, f"given[{name!r}]") for name, value in (given or {}).items()}


def draw_subgroups(spec: Spec, values: Floats, keys: NDArray[np.uint64], given: Mapping[str, float]) -> Indices:
    """For each key, a row of `subgroup_table`."""
    table = subgroup_table(spec)
    held = [(table[:, i] == given[name]) for i, name in enumerate(spec.subgroup_names) if name in given]
    allowed = np.logical_and.reduce([np.ones(len(table), bool), *held])
    if not allowed.any():
        raise ModelError("given must set a subgroup to 1 or 0, and leave one subgroup of each mixture possible.")
    bounds = np.cumsum((subgroup_shares(spec, values) + 1e-300) * allowed)
    return np.searchsorted(bounds, uniforms(derive_all(keys, stream("subgroup"))) * bounds[-1])


def draw_normals(
    binding: Binding, values: Floats, subjects: Indices, keys: NDArray[np.uint64], given: Mapping[str, float]
) -> Floats:
    """[path, effect] for paths of `subjects`. Effects in `given` are held, and the rest of their block follows."""
    named = dict(zip(binding.spec.names, values, strict=True))
    normals = np.zeros((len(subjects), binding.n_effects.max()))
    for b, block in enumerate(binding.spec.blocks):
        size = len(block.names)
        first, last = (f.reduceat(binding.slots[:, b], binding.table.offsets[:-1]) for f in (np.minimum, np.maximum))
        for occasion in range(int((last - first).max()) // size + 1):
            slot = first[subjects] + occasion * size
            paths = np.flatnonzero(slot <= last[subjects])
            streams = np.array([stream(name, occasion) for name in (*block.names, block.names)], np.uint64)
            draws = uniforms(derive_all(keys[paths, None], streams))
            normals[paths[:, None], slot[paths, None] + np.arange(size)] = _block(block, named, draws, given)
    return normals


def _block(block: Block, named: Mapping[str, float], draws: Floats, given: Mapping[str, float]) -> Floats:
    """From one uniform number for each effect, and a last one for the shared scale."""
    correlation = correlation_matrix(block, named)
    root = np.linalg.cholesky(correlation)
    scaled = ndtri(draws[:, :-1]) @ root.T  # the effects over their standard deviations
    held = [i for i, name in enumerate(block.names) if name in given]
    for i in held:
        if named[block.omegas[i]] == 0 and given[block.names[i]] != 0:
            raise ModelError(f"{block.names[i]} cannot be held away from 0 while {block.omegas[i]} is 0.")
    target = np.array([given[block.names[i]] / (named[block.omegas[i]] or 1) for i in held])
    inverse = np.linalg.inv(correlation[np.ix_(held, held)])
    regression = inverse @ correlation[held]
    scaled -= scaled[:, held] @ regression
    df = np.inf if block.df is None else float(evaluate(block.df, lambda symbol: named[symbol.name]))
    if df < np.inf:
        scaled *= np.sqrt((df - 2 + target @ inverse @ target) / chdtri(df + len(held), draws[:, -1:]))
    t = np.linalg.solve(root, (scaled + target @ regression).T).T / np.sqrt(1 - 2 / df)
    squared = (t**2).sum(axis=1, keepdims=True) + 1e-300
    return t * np.sqrt(evaluate(student.squared_radius(leaf("length"), as_expr(df)), lambda _: squared) / squared)
