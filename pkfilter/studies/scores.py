"""Simulated subjects of a design, and two independent estimates of each one's score.

An estimate is the score s plus noise. Its own outer product has the mean I + Var(noise), which makes a singular
matrix look regular. The product of two independent estimates has the mean I.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pkfilter.data.binding import Indices
from pkfilter.data.design import Design
from pkfilter.data.reader import read_data
from pkfilter.data.table import EventTable
from pkfilter.errors import OptionError
from pkfilter.filters.grid import Floats
from pkfilter.filters.simulation import simulate, table_for
from pkfilter.inference.coordinates import Coordinates
from pkfilter.inference.objective import Objective
from pkfilter.inference.scaling import choose_coordinates
from pkfilter.kernels.random import stream
from pkfilter.likelihood.problem import Options, Problem
from pkfilter.likelihood.surface import Surface
from pkfilter.model.spec import Spec, as_spec
from pkfilter.model.values import resolve, with_values

_STEP_BIAS = 2e-3  # allowed in one subject's log-likelihood; it changes the information in about that proportion
_OVERHEAD = 8_000  # what a subject costs outside the kernels, in state-steps
_LINEARISATION = 64  # what a guide costs, in draws


@dataclass(frozen=True, eq=False)
class Scores:
    """`first` and `second` are [subject, axis]. A subject with no observations has zeros."""

    first: Floats
    second: Floats
    work: float  # in steps of one state of one path: a measure of time that is the same on every machine
    lost: int  # subjects whose likelihood could not be computed

    def __len__(self) -> int:
        return len(self.first)

    @classmethod
    def join(cls, parts: Iterable["Scores"]) -> "Scores":
        first, second, work, lost = zip(*((p.first, p.second, p.work, p.lost) for p in parts), strict=True)
        return cls(np.vstack(first), np.vstack(second), sum(work), sum(lost))

    @property
    def matrix(self) -> Floats:
        """The information in one subject, on average."""
        product = np.einsum("si,sj->ij", self.first, self.second) / len(self)
        return (product + product.T) / 2

    def along(self, directions: Floats) -> Floats:
        """[subject, column]: each subject's estimate of vᵀ I v, for the columns v of `directions`."""
        return (self.first @ directions) * (self.second @ directions)

    def noise(self, directions: Floats) -> Floats:
        """By column, the standard error of vᵀ I v if its true value is 0, so that the scores are all noise.

        The products overstate it where a few true scores are large, and the differences where a few errors are.
        """
        squares = ((self.first - self.second) @ directions) ** 2 / 2
        from_differences = (squares**2).sum(axis=0) / 3  # a normal noise e has E e⁴ = 3 Var(e)²
        return np.sqrt(np.minimum(from_differences, (self.along(directions) ** 2).sum(axis=0))) / len(self)


class Scorer:
    """Simulates and scores subjects at the model's values. The first subjects settle the coordinates for all."""

    coordinates: Coordinates

    def __init__(
        self, model: Any, params: Mapping[str, float] | None, fixed: Mapping[str, float] | None, options: dict[str, Any]
    ) -> None:
        self.spec: Spec = with_values(as_spec(model), params, fixed)
        self.values, self.options = resolve(self.spec), Options.of(options)
        if all(parameter.fixed for parameter in self.spec.parameters):
            raise OptionError("Every parameter is fixed, so there is nothing for a design to inform.")
        if self.options.mcse is not None:
            raise OptionError("mcse= is the error of a log-likelihood. Here the simulated subjects set the precision.")

    def simulated(self, design: Design | EventTable, about: int, purpose: Any) -> tuple[EventTable, Indices]:
        """About so many new subjects, and the position in the design of each.

        They are whole copies of the design, or a random part of a design that is larger than that.
        """
        seed, size = stream(self.options.seed, "subjects", purpose), design.n_subjects
        copies = max(round(about / size), 1)
        if isinstance(design, Design):  # each copy draws its own times within windows
            counts = np.array([arm.subjects for arm in design.arms])
            larger = Design.of(replace(arm, subjects=arm.subjects * copies) for arm in design.arms)
            table, chosen = table_for(self.spec, larger, seed), np.arange(size * copies)
            ends = np.cumsum(counts)
            origin = np.concatenate([np.tile(np.arange(e - n, e), copies) for e, n in zip(ends, counts, strict=True)])
        else:
            table, chosen, origin = design, np.tile(np.arange(size), copies), np.arange(size)
        if size > 2 * about:
            chosen = np.sort(np.random.default_rng(seed).choice(size, about, replace=False))
        # Euler steps are a model of their own, and the mean score is 0 only on data from the same model.
        steps: dict[str, Any] = {"scheme": "euler", "dt": self.options.dt} if self.options.scheme == "euler" else {}
        table = table.take(chosen, np.arange(len(chosen)) + 1)
        return read_data(simulate(self.spec, table, seed=seed, threads=self.options.threads, **steps)), origin[chosen]

    def scores(self, table: EventTable, purpose: Any) -> Scores:
        seed, allowed = stream(self.options.seed, "scores", purpose), max(_STEP_BIAS * table.n_subjects, 0.1)
        problem = Problem(self.spec, table, replace(self.options, seed=seed, mcse=allowed))
        surface = Surface.plan(problem, self.values, purpose="first")
        if not hasattr(self, "coordinates"):
            self.coordinates = choose_coordinates(surface.modes, self.values)
        x = self.coordinates.x(self.values)
        point, other = surface.at(self.values), replace(surface, purpose="second")
        both = np.zeros((2, table.n_subjects, len(x)))
        for scores, own, at in zip(
            both, (surface, other), (point, other.sample(self.values, point.modes)), strict=True
        ):
            objective = Objective(own, self.coordinates)
            # Near a standard deviation of zero the steps are long, and first differences are not accurate enough.
            long_steps = np.abs(objective.steps(x)).max() > 0.01
            scores[problem.informative] = objective.slopes(x, at)[0] if long_steps else objective.scores(x, at)
        return Scores(both[0], both[1], _work(surface, len(x)), int((~np.isfinite(point.subjects)).sum()))


def _work(surface: Surface, axes: int) -> float:
    """Each of the two estimates takes an evaluation for each axis, and planning takes a few more."""
    problem = surface.problem
    layout = problem.compiled.layout
    per_step = layout.n_states * (2 if layout.has_steps or layout.is_adaptive else 1)
    steps = float(surface.tuned.sampler.cost() @ (surface.count + _LINEARISATION))
    return 2 * (axes + 3) * per_step * steps + _OVERHEAD * problem.table.n_subjects


def as_design(design: Any) -> Design | EventTable:
    return design if isinstance(design, Design) else read_data(design)
