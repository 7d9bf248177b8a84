"""A finished model: immutable, checked, and the form in which every other layer sees it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from pkfilter.errors import ModelError
from pkfilter.model import student
from pkfilter.model.expression import ZERO, Column, Expr, as_expr, leaf, walk
from pkfilter.model.functions import maximum, sqrt
from pkfilter.model.laws import Law, StudentT

Role = Literal["plain", "positive", "omega", "corr", "share", "df"]
DOSING_FIELDS = ("lag", "bioavailability", "duration", "rate")


@dataclass(frozen=True)
class Parameter:
    """A population parameter. The lower bound of a "positive" or "df" parameter cannot be reached."""

    name: str
    value: float
    lower: float = -math.inf
    upper: float = math.inf
    fixed: bool = False
    role: Role = "plain"


@dataclass(frozen=True, eq=False)
class Block:
    """Random effects that are drawn together. `df` is None for the normal law."""

    names: tuple[str, ...]
    omegas: tuple[str, ...]
    correlations: tuple[tuple[int, int, str], ...] = ()  # (i, j, parameter), with i < j
    df: Expr | None = None
    per: str | None = None

    @cached_property
    def normals(self) -> list[Expr]:
        """The standard normal numbers behind the effects."""
        return [leaf("normal", name) for name in self.names]

    @cached_property
    def cholesky(self) -> list[list[Expr]]:
        """The lower-triangular factor of the correlation matrix, by rows."""
        given = {(i, j): leaf("parameter", name) for i, j, name in self.correlations}
        rows: list[list[Expr]] = []
        for j in range(len(self.names)):
            row: list[Expr] = []
            for i, above in enumerate(rows):
                row.append((given.get((i, j), ZERO) - dot(row, above[:i])) / above[i])
            rows.append([*row, sqrt(maximum(1 - dot(row, row), 0))])
        return rows

    @cached_property
    def effects(self) -> list[Expr]:
        """The effects as functions of `normals`."""
        u = self.normals
        scale = 1 if self.df is None else student.matched_scale(self.df) * student.stretch(dot(u, u), self.df)
        pairs = zip(self.omegas, self.cholesky, strict=True)
        return [leaf("parameter", omega) * scale * dot(row, u[: len(row)]) for omega, row in pairs]

    @property
    def log_correction(self) -> Expr:
        """The log density of `normals`, less the standard normal one."""
        u = self.normals
        return ZERO if self.df is None else student.log_correction(dot(u, u), self.df, len(u))


@dataclass(frozen=True, eq=False)
class State:
    name: str
    initial: Expr | Law
    drift: Expr
    diffusion: tuple[tuple[int, Expr], ...] = ()  # (Brownian motion, loading)
    dosing: tuple[tuple[str, Expr], ...] | None = None  # by name in DOSING_FIELDS; None where m.dosing was not called


@dataclass(frozen=True, eq=False)
class Endpoint:
    name: str
    law: Law
    lloq: Expr | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Spec:
    """The four levels of a model. `mixtures` holds the subgroup names of each finite mixture."""

    parameters: tuple[Parameter, ...]
    blocks: tuple[Block, ...]
    mixtures: tuple[tuple[str, ...], ...]
    individuals: tuple[tuple[str, Expr], ...]
    states: tuple[State, ...]
    motions: tuple[str, ...]
    endpoints: tuple[Endpoint, ...]
    start: float | str | None = None

    def __repr__(self) -> str:
        from pkfilter.model.text import describe

        return describe(self)

    def __reduce__(self) -> tuple[Any, ...]:
        from pkfilter.model.storage import from_plain, to_plain

        return from_plain, (to_plain(self),)

    @property
    def spec(self) -> Spec:
        return self

    @cached_property
    def names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]

    @cached_property
    def effect_names(self) -> list[str]:
        return [name for block in self.blocks for name in block.names]

    @cached_property
    def subgroup_names(self) -> list[str]:
        return [name for mixture in self.mixtures for name in mixture]

    @cached_property
    def expressions(self) -> list[Expr]:
        """Every expression that the likelihood depends on."""
        found: list[Expr] = []

        def collect(expr: Expr) -> Expr:
            found.append(expr)
            return expr

        replace(self, individuals=(), endpoints=tuple(replace(e, lloq=None) for e in self.endpoints)).map(collect)
        return found

    @cached_property
    def columns(self) -> list[Column]:
        """The covariates that the likelihood depends on, in a fixed order."""
        return [expr.name for expr in walk(self.expressions) if expr.op == "covariate"]

    @cached_property
    def degrees_of_freedom(self) -> list[Expr]:
        laws = [*(state.initial for state in self.states), *(endpoint.law for endpoint in self.endpoints)]
        degrees = [block.df for block in self.blocks if block.df is not None]
        return degrees + [law.df for law in laws if isinstance(law, StudentT)]

    @property
    def is_stochastic(self) -> bool:
        """Whether the path is random, given the effects."""
        return any(state.diffusion or isinstance(state.initial, Law) for state in self.states)

    def random_states(self, starts: bool = True) -> list[int]:
        """The states that system noise reaches, directly or through a drift. With `starts`, random initial ones too."""
        states = {leaf("state", state.name): state for state in self.states}
        reached = {x for x, s in states.items() if s.diffusion or (starts and isinstance(s.initial, Law))}
        for _ in states:
            reached |= {x for x, state in states.items() if state.drift.leaves & reached}
        return [i for i, x in enumerate(states) if x in reached]

    def parameter(self, name: str) -> Parameter:
        for parameter in self.parameters:
            if parameter.name == name:
                return parameter
        raise ModelError(f"The model has no parameter {name!r}. Its parameters are {', '.join(self.names)}.")

    def map(self, change: Callable[[Expr], Expr]) -> Spec:
        """The model with `change` applied to each expression. Loadings that become zero are dropped."""

        def law(value: Any) -> Any:
            return change(value) if isinstance(value, Expr) else type(value).of([change(a) for a in value.arguments])

        def pairs(items: Sequence[tuple[Any, Expr]]) -> tuple[tuple[Any, Expr], ...]:
            return tuple((key, change(value)) for key, value in items)

        def optional(value: Expr | None) -> Expr | None:
            return None if value is None else change(value)

        def state(old: State) -> State:
            diffusion = tuple(pair for pair in pairs(old.diffusion) if pair[1] is not ZERO)
            dosing = None if old.dosing is None else pairs(old.dosing)
            return State(old.name, law(old.initial), change(old.drift), diffusion, dosing)

        return replace(
            self,
            blocks=tuple(replace(block, df=optional(block.df)) for block in self.blocks),
            individuals=pairs(self.individuals),
            states=tuple(map(state, self.states)),
            endpoints=tuple(Endpoint(e.name, law(e.law), optional(e.lloq)) for e in self.endpoints),
        )

    @cached_property
    def without_noise(self) -> Spec:
        """The model with no diffusion, and with each random initial state at its centre."""
        states = (
            replace(s, diffusion=(), initial=s.initial.centre if isinstance(s.initial, Law) else s.initial)
            for s in self.states
        )
        return replace(self, states=tuple(states), motions=())


def dot(a: Sequence[Any], b: Sequence[Any]) -> Expr:
    return sum((x * y for x, y in zip(a, b, strict=True)), as_expr(0))


def as_spec(model: Any) -> Spec:
    """The finished form of a model, or of a fit's model with the estimates as its values."""
    spec = getattr(model, "spec", None)
    if not isinstance(spec, Spec):
        raise ModelError(f"Expected a pk.Model or a fit, but got {type(model).__name__}.")
    return spec
