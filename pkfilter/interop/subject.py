"""One subject as a hidden Markov chain on its observations, in NumPy alone."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.fft import idct
from scipy.special import ndtri

from pkfilter.data.binding import Binding, Indices
from pkfilter.data.timeline import build_timeline
from pkfilter.filters import population
from pkfilter.filters.grid import Floats
from pkfilter.filters.paths import leaf_values, value_rows
from pkfilter.filters.simulation import subject_quantities
from pkfilter.interop.stepper import Stepper
from pkfilter.model.evaluate import Lookup, evaluate, evaluate_all
from pkfilter.model.expression import as_expr
from pkfilter.model.functions import truncate_roots


@dataclass(frozen=True, eq=False)
class Subject:
    """A particle has the columns `names`: the states that noise reaches, then what is constant along its path.

    Whatever is the same in every particle is left out, since SQMC cannot order particles by it. Where a transition has
    no Gaussian density, a last column marks the particle's parent.
    """

    stepper: Stepper
    values: Floats
    given: Mapping[str, float]

    @property
    def binding(self) -> Binding:
        return self.stepper.launcher.grid.timeline.binding

    @property
    def is_gaussian(self) -> bool:
        return self.stepper.launcher.compiled.is_kalman

    @cached_property
    def rows(self) -> Indices:
        """Of the table, by observation."""
        return np.flatnonzero(self.binding.table.observed)

    @cached_property
    def _stops(self) -> list[int]:
        """−1, then the operation of each observation."""
        return [-1, *self.stepper.launcher.grid.timeline.recorded[self.rows].tolist()]

    @cached_property
    def _observations(self) -> Any:
        timeline = build_timeline(self.binding, True, self.binding.table.observed)
        return timeline.operations[timeline.recorded]

    def _draw_constants(self, keys: Any) -> Floats:
        """[particle, (the normal numbers behind the effects, the subgroups' combination)]."""
        normals = population.draw_normals(self.binding, self.values, np.zeros(len(keys), int), keys, self.given)
        return np.column_stack([normals, population.draw_subgroups(self.binding.spec, self.values, keys, self.given)])

    @cached_property
    def _constants(self) -> tuple[Floats, Indices]:
        """One draw of the constants, and which of them differ between particles."""
        draws = self._draw_constants(np.arange(8, dtype=np.uint64))
        grouped = any(all(self.given.get(name) != 1 for name in names) for names in self.binding.spec.mixtures)
        return draws[0], np.flatnonzero([*(draws[:, :-1].std(axis=0) > 1e-9), grouped])

    @cached_property
    def _slots(self) -> dict[int, tuple[str, bool]]:
        """For each normal number, its effect and whether it is standard normal and independent of the rest."""
        slots: dict[int, tuple[str, bool]] = {}
        for b, block in enumerate(self.binding.spec.blocks):
            plain = block.df is None and not self.given.keys() & set(block.names)
            for occasion, slot in enumerate(np.unique(self.binding.slots[:, b]), 1):
                suffix = f"_{occasion}" if block.per else ""
                slots |= {slot + i: (f"normal_{name}{suffix}", plain) for i, name in enumerate(block.names)}
        return slots

    @cached_property
    def names(self) -> list[str]:
        names = [self.binding.spec.states[i].name for i in self.stepper.random]
        names += [self._slots.get(column, ("subgroups",))[0] for column in self._constants[1]]
        return names if self.is_gaussian else [*names, "parent"]

    def _split(self, x: Any) -> tuple[Floats, Floats]:
        """The random states and all the constants."""
        x, (example, varying), k = np.reshape(x, (-1, len(self.names))), self._constants, len(self.stepper.random)
        constants = np.tile(example, (len(x), 1))
        constants[:, varying] = x[:, k : k + len(varying)]
        return x[:, :k], constants

    def _move(self, start: int, end: int, states: Floats, constants: Floats, noise: Any = ()) -> Floats:
        values, groups = value_rows(self.binding.spec, self.values), constants[:, -1].astype(int)
        noise = np.reshape(noise, (len(states), np.size(noise) // len(states)))
        return self.stepper.move(self._stops[start], self._stops[end], values, groups, constants[:, :-1], states, noise)

    def _gaussian(self, t: int, states: Floats, constants: Floats) -> tuple[Floats, Floats, Floats]:
        """The mean of the next states, and the SDs and axes of their covariance. An SD is 0 where nothing varies."""
        moments, k = self._move(t, t + 1, states, constants), states.shape[1]
        covariance, (i, j) = np.zeros((len(states), k, k)), np.triu_indices(k)
        covariance[:, j, i] = np.nan_to_num(moments[:, len(self.binding.spec.states) :], posinf=0, neginf=0)
        variances, axes = np.linalg.eigh(covariance)
        sds = np.sqrt(np.where(variances > 1e-13 * variances[:, -1:], variances, 0))
        return moments[:, self.stepper.random], sds[:, ::-1], axes[..., ::-1]

    def step(self, t: int, before: Any, uniforms: Floats, generator: np.random.Generator) -> Floats:
        """Particles at observation `t`. `uniforms` decide the effects and the slowest parts of the noise."""
        n, k = len(uniforms), len(self.stepper.random)
        leading = list(ndtri(np.clip(uniforms, 1e-16, 1 - 1e-16)).T)
        supply = itertools.chain(leading, (generator.standard_normal(n) for _ in itertools.count()))
        if t:
            states, constants = (np.broadcast_to(part, (n, part.shape[1])) for part in self._split(before))
        else:
            states, constants = np.zeros((n, k)), self._draw_constants(generator.integers(2**64, size=n, dtype="u8"))
            for slot in (slot for slot, (_, plain) in self._slots.items() if plain):
                constants[:, slot] = next(supply)
        varying = constants[:, self._constants[1]]
        if self.is_gaussian:
            mean, sds, axes = self._gaussian(t, states, constants)
            noise = sds * np.array(list(itertools.islice(supply, k))).T
            return np.column_stack([mean + np.einsum("nij,nj->ni", axes, noise), varying])
        kicks, motions = self.stepper.kicks(*self._stops[t : t + 2]), self.stepper.launcher.compiled.layout.n_noises
        # Cosine coefficients of the kicks are independent standard normals too, and the first ones matter most.
        noise = np.reshape(list(itertools.islice(supply, kicks * motions)), (kicks, motions, n))
        noise = idct(noise, norm="ortho", axis=0) if noise.size else noise
        moved = self._move(t, t + 1, states, constants, np.moveaxis(noise, 2, 0))[:, self.stepper.random]
        return np.column_stack([moved, varying, _mark(states if t else moved, varying)])

    def log_transition(self, t: int, before: Any, after: Any) -> Floats:
        """The log density of `after` at observation `t`, given `before`. Either may be a single particle."""
        (states, constants), (reached, kept) = self._split(before), self._split(after)
        if not self.is_gaussian:
            parent = np.reshape(after, (-1, len(self.names)))[:, -1]
            return np.where(parent == _mark(states, constants[:, self._constants[1]]), 0, -np.inf)
        mean, sds, axes = self._gaussian(t, states, constants)
        along = ((reached - mean)[..., None] * axes).sum(axis=1)
        with np.errstate(all="ignore"):
            free = -0.5 * (along / sds) ** 2 - np.log(sds * np.sqrt(2 * np.pi))
        pinned = np.where(np.abs(along) <= 1e-9 * np.abs(mean).max(axis=1, keepdims=True), 0, -np.inf)
        return np.where((constants == kept).all(axis=1), np.where(sds > 0, free, pinned).sum(axis=1), -np.inf)

    def _lookup(self, t: int, x: Any) -> tuple[Lookup, Floats]:
        states, constants = self._split(x)
        spec, n = self.binding.spec, len(states)
        whole = self._move(t + 1, t + 1, states, constants)[:, : len(spec.states)]
        values = value_rows(spec, self.values)[constants[:, -1].astype(int)]
        return leaf_values(self.binding, np.full(n, self.rows[t]), values, constants, np.arange(n), whole), whole

    def _law(self, t: int) -> tuple[Any, list[Any]]:
        law = self.binding.spec.endpoints[self.stepper.launcher.grid.timeline.endpoint[self.rows[t]]].law
        return law, [truncate_roots(feature) for feature in law.features]

    def log_observation(self, t: int, x: Any, y: Any) -> Floats:
        """A censored row has the probability of its interval, whatever `y` is."""
        (law, features), (lookup, states), row = self._law(t), self._lookup(t, x), self._observations[t]
        if self.binding.table.cens[self.rows[t]]:
            density = law.log_between(as_expr(row["lower"]), as_expr(row["upper"]), features)
        else:
            density = law.log_density(as_expr(np.asarray(y).item()), features)
        return np.fmax(np.broadcast_to(evaluate(density, lookup), len(states)), -np.inf)

    def observation_quantile(self, t: int, x: Any, probability: Floats) -> Floats:
        law, features = self._law(t)
        probability, *values = np.broadcast_arrays(probability, *evaluate_all(features, self._lookup(t, x)[0]))
        return law.quantile(probability, values)

    def frame(self, t: int, x: Any) -> pd.DataFrame:
        spec, (lookup, states) = self.binding.spec, self._lookup(t, x)
        quantities = subject_quantities(spec) | {"IPRED": truncate_roots(self._law(t)[0].centre)}
        columns = dict(zip(quantities, evaluate_all(list(quantities.values()), lookup), strict=True))
        return pd.DataFrame(states, columns=[state.name for state in spec.states]).assign(**columns)


def _mark(states: Floats, varying: Floats) -> Floats:
    """A number that tells particles apart, and that copies of one share to the last bit."""
    columns = np.nan_to_num(np.column_stack([states, varying]), posinf=0, neginf=0).T
    return sum((column / (i + np.pi) for i, column in enumerate(columns)), np.zeros(len(states)))
