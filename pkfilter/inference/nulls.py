"""What a null hypothesis does to a model: the parameters that drop out, and the law of the likelihood ratio."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.optimize import nnls
from scipy.special import chdtrc

from pkfilter.data.binding import Binding
from pkfilter.filters.grid import Floats
from pkfilter.model.expression import ZERO, Expr, leaf, substitute
from pkfilter.model.laws import Law, LocationScale
from pkfilter.model.spec import Spec, State

_DIRECTIONS = 20_000


def idle_parameters(binding: Binding, held: Mapping[str, float]) -> list[str]:
    """The estimated parameters that the likelihood no longer depends on, once those in `held` have these values.

    The values are put into the expressions, which simplify. An effect with no spread is 0, as is a subgroup with no
    share, and a state that nothing moves stays at its initial value.
    """
    spec = binding.spec
    known = {p.name: p.value for p in spec.parameters if p.fixed} | dict(held)
    constants: dict[Expr, Expr | float] = {leaf("parameter", name): value for name, value in known.items()}
    for block in spec.blocks:
        constants |= {leaf("effect", n): 0 for n, o in zip(block.names, block.omegas, strict=True) if known.get(o) == 0}
    mixtures = [[name for name in mixture if known.get(f"share_{name}") != 0] for mixture in spec.mixtures]
    constants |= {leaf("subgroup", name): 0 for name in spec.subgroup_names if known.get(f"share_{name}") == 0}
    spec = spec.map(lambda expr: substitute([expr], constants)[0])
    spec = replace(spec, states=tuple(map(_without_idle_law, spec.states)))
    at_rest = _at_rest(spec, set(binding.dose_state[binding.is_dose]))
    exprs = _observable(spec.map(lambda expr: substitute([expr], at_rest)[0]))
    used = {symbol.name for expr in exprs for symbol in expr.leaves if symbol.op == "parameter"}
    effects = {symbol.name for expr in exprs for symbol in expr.leaves if symbol.op == "effect"}
    for block in spec.blocks:
        live = [name in effects for name in block.names]
        used |= {omega for omega, is_live in zip(block.omegas, live, strict=True) if is_live}
        used |= {name for i, j, name in block.correlations if live[i] and live[j]}
        used |= {symbol.name for symbol in block.df.leaves} if block.df is not None and any(live) else set()
    for mixture, present in zip(spec.mixtures, mixtures, strict=True):
        versions = [substitute(exprs, {leaf("subgroup", name): name == one for name in present}) for one in present]
        if len(present) == 1 or len({tuple(map(id, version)) for version in versions}) > 1:
            used |= {f"share_{name}" for name in mixture}
    return [name for name in spec.names if name not in used and name not in known]


def _without_idle_law(state: State) -> State:
    law = state.initial
    return replace(state, initial=law.centre) if isinstance(law, LocationScale) and law.arguments[1] is ZERO else state


def _at_rest(spec: Spec, dosed: set[int]) -> dict[Expr, Expr]:
    """The states that never leave their initial values, with those values."""
    drifts = {leaf("state", state.name): state.drift for state in spec.states}
    resting = {
        leaf("state", state.name): state.initial
        for i, state in enumerate(spec.states)
        if i not in dosed and not state.diffusion and isinstance(state.initial, Expr)
        if not state.initial.uses("covariate", "time")
    }
    for _ in spec.states:
        resting = {key: value for key, value in resting.items() if substitute([drifts[key]], resting)[0] is ZERO}
    return resting


def _observable(spec: Spec) -> list[Expr]:
    """The expressions of the endpoints, and of the states that lead to them."""
    exprs = [argument for endpoint in spec.endpoints for argument in endpoint.law.arguments]
    waiting = {leaf("state", state.name): state for state in spec.states}
    for expr in exprs:
        for state in [waiting.pop(symbol) for symbol in expr.leaves if symbol in waiting]:
            exprs += state.initial.arguments if isinstance(state.initial, Law) else [state.initial]
            exprs += [state.drift, *(value for _, value in (*state.diffusion, *(state.dosing or ())))]
    return exprs


def boundary_weights(covariance: Floats, seed: int) -> Floats:
    """The chance that 0, 1, 2, ... of the estimates leave their bounds under the null (Self and Liang, 1987).

    `covariance` is that of the estimates if they were not bounded, each signed to point away from its bound.
    """
    size = len(covariance)
    errors = np.sqrt(np.diag(covariance))
    correlation = covariance / np.outer(errors, errors)
    if size == 2:
        neither = np.arccos(correlation[0, 1]) / (2 * np.pi)
        return np.array([neither, 0.5, 0.5 - neither])
    whiten = np.linalg.inv(np.linalg.cholesky(correlation))
    normals = np.random.default_rng(seed).standard_normal((_DIRECTIONS, size))
    return np.bincount([np.count_nonzero(nnls(whiten, z)[0]) for z in normals], minlength=size + 1) / _DIRECTIONS


def mixture_pvalue(statistic: float, weights: Floats, least_df: int) -> float:
    """P(T ≥ statistic), where T is χ²(least_df + i) with the chance `weights[i]`."""
    degrees = least_df + np.arange(len(weights))
    return 1.0 if statistic <= 0 else float(weights[degrees > 0] @ chdtrc(degrees[degrees > 0], statistic))
