"""`Model`: declares the four levels one call at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pkfilter.errors import ModelError
from pkfilter.model import values
from pkfilter.model.expression import TIME, Column, Expr, Term, as_expr, leaf, rewrite
from pkfilter.model.functions import exp
from pkfilter.model.laws import Law, Normal, StudentT
from pkfilter.model.spec import Block, Endpoint, Parameter, Role, Spec, State
from pkfilter.model.values import number

MAX_STATES = 40
_LEVELS = {
    "state": "a state",
    "time": "the time",
    "effect": "a random effect",
    "subgroup": "a subgroup",
    "covariate": "a covariate",
    "observed": "the observed value of a custom law",
}


class Model:
    """A mixed-effects SDE model. `start` is the time at which paths start, or "first_row"."""

    def __init__(self, start: float | str | None = None) -> None:
        if start is not None and start != "first_row":
            start = number(start, "start, unless it is 'first_row',")
        self._start = start
        self._owner = _Owner()
        self._parameters: dict[str, Parameter] = {}
        self._blocks: list[Block] = []
        self._mixtures: list[tuple[str, ...]] = []
        self._individuals: dict[str, Expr] = {}
        self._states: dict[str, State] = {}
        self._has_equation: set[str] = set()
        self._motions: list[tuple[str, bool]] = []  # (name, whether it is one state's own)
        self._endpoints: dict[str, Endpoint] = {}
        self._finished: tuple[list[Any], Spec] | None = None

    # Population

    def parameter(
        self, name: str, value: float, lower: float | None = None, upper: float | None = None, fixed: bool = False
    ) -> Expr:
        """A population parameter with the start value `value`."""
        low = -math.inf if lower is None else number(lower, f"The lower bound of {name}")
        high = math.inf if upper is None else number(upper, f"The upper bound of {name}")
        role: Role = "df" if value == math.inf else "plain"
        self._add([Parameter(name, number(value, f"The value of {name}"), low, high, bool(fixed), role)])
        return leaf("parameter", name, self._owner)

    # Random effects

    def effect(
        self, name: str, sd: float, law: StudentT | None = None, per: str | None = None, fixed: bool = False
    ) -> Expr:
        """The random effect `eta_<name>`, whose standard deviation is the parameter `omega_<name>`."""
        return self.effects({name: sd}, law=law, per=per, fixed=fixed)[0]

    def effects(
        self,
        sds: Mapping[str, float],
        corr: Any = 0.0,
        law: StudentT | None = None,
        per: str | None = None,
        fixed: bool = False,
    ) -> tuple[Expr, ...]:
        """A block of correlated effects. `corr` is a number or a matrix; None holds it at zero."""
        if not isinstance(sds, Mapping) or not sds:
            raise ModelError("effects takes a mapping from names to standard deviations, as in {'cl': 0.3, 'v': 0.2}.")
        if law is not None and not (isinstance(law, StudentT) and len(law.arguments) == 1):
            raise ModelError(f"The law of an effect is None (normal) or pk.StudentT(df=...), not {law!r}.")
        df = None if law is None else self._accept(law.df, "df", *_LEVELS)
        suffix = "" if per is None else f"_{_name(per, 'column')}"
        stems = [_name(name, "effect") for name in sds]
        omegas = [
            Parameter(f"omega_{stem}{suffix}", number(sd, f"The sd of {stem}"), 0.0, math.inf, bool(fixed), "omega")
            for stem, sd in sds.items()
        ]
        pairs = [] if corr is None else list(itertools.combinations(range(len(stems)), 2))
        matrix = _correlations(0.0 if corr is None else corr, len(stems))
        links = [
            Parameter(f"corr_{stems[i]}_{stems[j]}{suffix}", float(matrix[i, j]), -1.0, 1.0, bool(fixed), "corr")
            for i, j in pairs
        ]
        self._add(omegas + links)
        names = tuple(f"eta_{stem}{suffix}" for stem in stems)
        linked = tuple((i, j, link.name) for (i, j), link in zip(pairs, links, strict=True))
        self._blocks.append(Block(names, tuple(omega.name for omega in omegas), linked, df, per))
        return tuple(leaf("effect", name, self._owner) for name in names)

    def subgroups(self, shares: Mapping[str, float], fixed: bool = False) -> tuple[Expr, ...]:
        """A finite mixture: one 0/1 indicator per subgroup, each with the parameter `share_<name>`."""
        if not isinstance(shares, Mapping) or len(shares) < 2:
            raise ModelError("subgroups takes two or more names with their shares, as in {'poor': 0.2, 'normal': 0.8}.")
        given = {_name(name, "subgroup"): number(share, f"The share of {name}") for name, share in shares.items()}
        if abs(sum(given.values()) - 1) > 1e-6:
            raise ModelError(f"The shares of {', '.join(given)} add up to {sum(given.values()):g}, not 1.")
        self._add([Parameter(f"share_{name}", share, 0.0, 1.0, bool(fixed), "share") for name, share in given.items()])
        self._mixtures.append(tuple(given))
        return tuple(leaf("subgroup", name, self._owner) for name in given)

    def lognormal(self, name: str, value: float, sd: float, law: StudentT | None = None) -> Expr:
        """A strictly positive `parameter(name, value) * exp(effect(name, sd, law))`, named as an individual one."""
        typical = Parameter(name, number(value, f"The value of {name}"), 0.0, role="positive")
        self._check_new([typical])
        position = len(self._parameters)
        effect = self.effect(name, sd, law)
        ordered = list(self._parameters.values())
        ordered.insert(position, typical)
        self._parameters = {parameter.name: parameter for parameter in ordered}
        return self.individual(name, leaf("parameter", name, self._owner) * exp(effect))

    def individual(self, name: str, expression: Term) -> Expr:
        """Name an individual parameter for tables and plots. A later call with the same name replaces it."""
        value = self._accept(expression, f"the individual parameter {name}", "state", "time")
        self._individuals[_name(name, "individual parameter")] = value
        return value

    # Known inputs

    @property
    def time(self) -> Expr:
        return TIME

    def covariate(self, column: str, carry: str = "backward") -> Expr:
        """A data column. Between two rows it has the later row's value, or the earlier's with carry="forward"."""
        if carry not in ("backward", "forward"):
            raise ModelError(f"carry is 'backward' or 'forward', not {carry!r}.")
        return leaf("covariate", Column(_name(column, "column"), carry))

    def dosing(
        self,
        state: Expr,
        lag: Term | None = None,
        bioavailability: Term | None = None,
        duration: Term | None = None,
        rate: Term | None = None,
    ) -> None:
        """How doses enter `state`. `rate` and `duration` apply where RATE is −1 and −2."""
        old = self._own_state(state, "dosing")
        if old.dosing is not None:
            raise ModelError(f"The dosing of {old.name} is already set. Give all its options in one m.dosing call.")
        given = {"lag": lag, "bioavailability": bioavailability, "duration": duration, "rate": rate}
        rules = {k: self._accept(v, f"the {k} of {old.name}", "state") for k, v in given.items() if v is not None}
        self._states[old.name] = replace(old, dosing=tuple(rules.items()))

    # Latent path

    def state(self, name: str, initial: Term | Law = 0) -> Expr:
        """A latent state. `initial` is an expression, or a Normal, LogNormal or StudentT law."""
        if _name(name, "state") in self._states:
            raise ModelError(f"The model already has a state named {name!r}.")
        if len(self._states) == MAX_STATES:
            raise ModelError(f"A model can have at most {MAX_STATES} states.")
        what = f"the initial value of {name}"
        if isinstance(initial, Law) and not initial.normals:
            raise ModelError(f"The law of {what} must be Normal, LogNormal or StudentT.")
        start = self._law(initial, what, "state") if isinstance(initial, Law) else self._accept(initial, what, "state")
        self._states[name] = State(name, start, as_expr(0))
        return leaf("state", name, self._owner)

    def sde(self, state: Expr, drift: Term, diffusion: Term | Mapping[str, Term] = 0) -> None:
        """The Itô equation d state = drift dt + diffusion dW. A mapping shares named Brownian motions."""
        old = self._own_state(state, "sde")
        if old.name in self._has_equation:
            raise ModelError(f"{old.name} already has an equation. Give each state one m.sde call.")
        shared = isinstance(diffusion, Mapping)
        given = diffusion if isinstance(diffusion, Mapping) else {old.name: diffusion}
        slope = self._accept(drift, f"the drift of {old.name}")
        loadings = {
            (_name(motion, "Brownian motion"), not shared): self._accept(loading, f"the diffusion of {old.name}")
            for motion, loading in given.items()
        }
        loadings = {motion: loading for motion, loading in loadings.items() if loading is not as_expr(0)}
        self._motions += [motion for motion in loadings if motion not in self._motions]
        numbered = tuple((self._motions.index(motion), loading) for motion, loading in loadings.items())
        self._states[old.name] = replace(old, drift=slope, diffusion=numbered)
        self._has_equation.add(old.name)

    # Observations

    def observe(self, name: str, law: Law, lloq: float | str | Expr | None = None) -> None:
        """An endpoint. `lloq`, a number or a column, is the limit below which simulations are censored."""
        if _name(name, "endpoint") in self._endpoints:
            raise ModelError(f"The model already has an endpoint named {name!r}.")
        if not isinstance(law, Law):
            raise ModelError(f"observe takes a law, such as {Normal.__name__}(conc, sd=add_sd), not {law!r}.")
        limit = self.covariate(lloq) if isinstance(lloq, str) else lloq
        if limit is not None:
            limit = self._accept(limit, f"the lloq of {name}", "state", "effect", "subgroup")
        self._endpoints[name] = Endpoint(name, self._law(law, f"the law of {name}"), limit)

    # The finished model

    @property
    def spec(self) -> Spec:
        """The finished, immutable form of the model as it is now."""
        parts: list[dict[str, Any]] = [self._parameters, self._individuals, self._states, self._endpoints]
        stamp = [item for part in parts for item in part.values()]
        if self._finished is None or list(map(id, stamp)) != list(map(id, self._finished[0])):
            self._finished = (stamp, self._finish())
        return self._finished[1]

    def __repr__(self) -> str:
        return repr(self._draft())

    def _draft(self) -> Spec:
        def disown(expr: Expr) -> Expr:
            return expr if expr.args or expr.op == "constant" else leaf(expr.op, expr.name)

        return Spec(
            tuple(self._parameters.values()),
            tuple(self._blocks),
            tuple(self._mixtures),
            tuple(self._individuals.items()),
            tuple(self._states.values()),
            tuple(name for name, _ in self._motions),
            tuple(self._endpoints.values()),
            self._start,
        ).map(lambda expr: rewrite([expr], disown)[0])

    def _finish(self) -> Spec:
        spec = self._draft()
        for name in self._states:
            if name not in self._has_equation:
                raise ModelError(f"The state {name} has no equation. Add m.sde({name}, drift=...).")
        if not spec.endpoints:
            raise ModelError("The model observes nothing. Add m.observe(name, law).")
        used = {(symbol.op, symbol.name) for expr in spec.expressions for symbol in expr.leaves}
        declared = [("parameter", p.name) for p in spec.parameters if p.role in ("plain", "positive", "df")]
        unused = [
            name for kind, name in declared + [("effect", n) for n in spec.effect_names] if (kind, name) not in used
        ]
        unused += [" / ".join(m) for m in spec.mixtures if not any(("subgroup", name) in used for name in m)]
        if unused:
            raise ModelError(f"Unused: {', '.join(unused)}. Use each in an equation or a law, or remove it.")
        degrees = {df.name for df in spec.degrees_of_freedom if df.op == "parameter"}
        parameters = (
            replace(p, role="df", lower=max(p.lower, 2.0))
            if p.name in degrees
            else replace(p, role="plain")
            if p.role == "df"
            else p
            for p in spec.parameters
        )
        spec = replace(spec, parameters=tuple(parameters))
        values.resolve(spec)
        return spec

    # Checks

    def _check_new(self, parameters: list[Parameter]) -> None:
        taken = set(self._parameters)
        for parameter in parameters:
            if _name(parameter.name, "parameter") in taken:
                raise ModelError(f"The model already has a parameter named {parameter.name!r}.")
            if not parameter.lower < parameter.upper:
                raise ModelError(f"The bounds of {parameter.name} leave no room. To hold it, use fixed=True.")
            values.check_range(parameter, parameter.value)
            taken.add(parameter.name)

    def _add(self, parameters: list[Parameter]) -> None:
        self._check_new(parameters)
        self._parameters |= {parameter.name: parameter for parameter in parameters}

    def _accept(self, term: Term, what: str, *barred: str, allowed: str | None = None) -> Expr:
        expr = as_expr(term)
        for symbol in expr.leaves:
            if symbol.value.owner not in (None, self._owner):
                raise ModelError(f"{symbol.name} in {what} belongs to another model. Declare it on this one.")
            if symbol.op in (*barred, "observed") and symbol.op != allowed:
                raise ModelError(
                    f"{symbol!r} is {_LEVELS[symbol.op]}, which has no meaning in {what}. "
                    "Write it in terms of the parameters."
                )
        return expr

    def _law(self, law: Law, what: str, *barred: str) -> Law:
        if isinstance(law, StudentT):
            if len(law.arguments) == 1:
                raise ModelError(f"For {what}, StudentT needs a mean and an sd as well as df.")
            self._accept(law.df, "df", *_LEVELS)
        for argument in law.arguments:
            self._accept(argument, what, *barred, allowed="observed")
        return law

    def _own_state(self, state: Expr, call: str) -> State:
        if not isinstance(state, Expr) or state.op != "state":
            raise ModelError(f"m.{call} takes a state as m.state returned it, not {state!r}.")
        return self._states[self._accept(state, f"m.{call}").name]


class _Owner:
    """Marks the symbols of one model."""


def _name(name: Any, what: str) -> str:
    if not isinstance(name, str) or not name.strip():
        raise ModelError(f"The name of a {what} must be text, not {name!r}.")
    return name


def _correlations(corr: Any, size: int) -> Any:
    matrix = np.asarray(corr, dtype=float)
    if matrix.ndim == 0:
        matrix = np.where(np.eye(size), 1.0, matrix)
    if matrix.shape != (size, size) or not np.allclose(matrix, matrix.T) or not np.allclose(np.diag(matrix), 1):
        raise ModelError(f"corr must be a number or a symmetric {size} × {size} matrix with ones on its diagonal.")
    if np.linalg.eigvalsh(matrix)[0] <= 0:
        raise ModelError("corr is not a positive definite matrix: no effects can have these correlations.")
    return matrix
