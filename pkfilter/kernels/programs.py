"""A model's own small functions, as expressions on the rows and inputs of `layout`."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple, TypeVar

from pkfilter.kernels import flows, kicks
from pkfilter.kernels import layout as at
from pkfilter.kernels.algebra import Algebra, linear_coefficients
from pkfilter.kernels.densities import Density
from pkfilter.kernels.flows import Matrix, Vector
from pkfilter.kernels.guides import OwnGuide, own_rows, shared_guide
from pkfilter.kernels.layout import Layout, Variant, row, rows, scalar, stored
from pkfilter.kernels.lowering import Program
from pkfilter.kernels.maths import normal_quantile
from pkfilter.model.expression import TIME, ZERO, Expr, as_expr, largest_parts, leaf, rewrite, substitute
from pkfilter.model.functions import maximum, minimum, sqrt, truncate_roots, where
from pkfilter.model.laws import Law, LogNormal, Normal
from pkfilter.model.spec import DOSING_FIELDS, Spec, dot

INF = math.inf
_MOST_LINEAR_STATES = 12  # a matrix exponential costs n³; beyond this the sparse Rosenbrock steps are quicker
_MOST_TRACED = 10  # random states and noises, beyond which the programs of a draw's own guide compile too slowly
_TRACING_TOLERANCE = 0.03  # its error costs a guide a little variance, and no bias

Item = TypeVar("Item")


class Programs(NamedTuple):
    layout: Layout
    floors: list[float]  # for each state, the share of its peak below which its relative accuracy stops mattering
    table: list[Program | None]


def build(spec: Spec, variant: Variant) -> Programs:
    return _Builder(spec, variant).finish()


class _Builder:
    def __init__(self, spec: Spec, variant: Variant) -> None:
        effects = {leaf("effect", n): e for b in spec.blocks for n, e in zip(b.names, b.effects, strict=True)}
        self.spec = spec = spec.map(lambda expr: substitute([expr], effects)[0])
        self.variant = variant
        self.x = [leaf("state", state.name) for state in spec.states]
        self.drift = [state.drift for state in spec.states]
        loadings = [dict(state.diffusion) for state in spec.states]
        motions = ({x: g[m] for x, g in zip(self.x, loadings, strict=True) if m in g} for m in range(len(spec.motions)))
        self.motions = [motion for motion in motions if motion]
        self.starts = [state.initial for state in spec.states]
        self.laws = [endpoint.law for endpoint in spec.endpoints]
        self.matrix, self.random = self._linear(self.drift, self.x), spec.random_states()
        self.pairs = self._kalman_pairs() if variant.kalman and not variant.euler else []
        self.floors = [self._floor(x) for x in self.x]
        self.layout = self._layout()
        self.noise = rows(self.layout.noises, self.layout.n_noises)
        self.in_logs = [
            bool(self.noise) and self._is_multiplicative(x, f) for x, f in zip(self.x, self.drift, strict=True)
        ]
        self.own = None
        if self.layout.n_segment_rows:
            floors = [floor * scalar(self.layout.scales + i) for i, floor in enumerate(self.floors)]
            self.own = OwnGuide(self.layout, self._random(self.x), self._random(floors), self._random(self.in_logs))

    def _random(self, by_state: Sequence[Item]) -> list[Item]:
        return [by_state[i] for i in self.random]

    def _linear(self, drift: Vector, moving: Vector) -> Matrix | None:
        """The matrix of the drift, if that is linear in the `moving` states and does not depend on the time."""
        if len(drift) > _MOST_LINEAR_STATES or any(f.uses("time") for f in drift):
            return None
        matrix = []
        for f in drift:
            if (coefficients := linear_coefficients(f, moving)) is None:
                return None
            known = dict(zip(moving, coefficients, strict=True))
            matrix.append([truncate_roots(known.get(x, ZERO)) for x in self.x])
        return matrix

    def _kalman_pairs(self) -> list[tuple[int, int]]:
        """The covariances that a Kalman filter must carry; none if the model is not linear and Gaussian."""
        if (
            self.matrix is None
            or any(g.uses("state", "time") for motion in self.motions for g in motion.values())
            or any(isinstance(start, Law) and not isinstance(start, Normal) for start in self.starts)
            or any(not isinstance(law, Normal | LogNormal) or law.features[1].uses("state") for law in self.laws)
            or any(linear_coefficients(law.features[0], self.x) is None for law in self.laws)
        ):
            return []
        return [(i, j) for i in self.random for j in self.random if i <= j]

    def _floor(self, x: Expr) -> float:
        seen_by = [law for law in self.laws if any(x in feature.leaves for feature in law.features)]
        at_zero = dict.fromkeys(self.x, 0.0)
        additive = all(type(law) is Normal and substitute(law.arguments, at_zero)[1] is not ZERO for law in seen_by)
        return 1e-2 if not seen_by else 1e-3 if additive else 1e-7

    def _layout(self) -> Layout:
        spec, n = self.spec, len(self.x)
        start_noises = 0 if self.pairs else sum(start.normals for start in self.starts if isinstance(start, Law))
        n_noises = 0 if self.pairs else max(len(self.motions), start_noises)
        n_features = max(len(law.features) for law in self.laws)
        n_values, guided = len(spec.names) + len(spec.subgroup_names), n_noises + n
        inflows = at.FIRST_STATE + n + len(self.pairs) + n
        traced = len(self.random) if n_noises and len(self.random) + n_noises <= _MOST_TRACED else 0
        steering, segment, own = own_rows(n_noises, traced)
        normals = inflows + n + n_noises + guided + own
        features = normals + len(spec.effect_names)
        values = at.FIRST_GUIDE + guided * (guided + 1) + n
        return Layout(
            n_states=n,
            n_moments=n + len(self.pairs),
            n_noises=n_noises,
            n_features=n_features,
            n_blocks=len(spec.blocks),
            n_covariates=len(spec.columns),
            n_values=n_values,
            is_linear=int(self.matrix is not None),
            is_adaptive=0,
            is_euler=int(self.variant.euler),
            has_steps=int(self.variant.euler or (bool(self.motions) and not self.pairs)),
            has_random_start=int(start_noises > 0),
            n_steering_rows=steering,
            n_segment_rows=segment,
            inflows=inflows,
            noises=inflows + n,
            shifts=inflows + n + n_noises,
            own=normals - own,
            normals=normals,
            features=features,
            n_rows=features + 2 + 3 * n_features,
            scales=values - n,
            values=values,
            covariates=values + n_values,
            n_inputs=values + n_values + len(spec.columns),
            densities=at.FIRST_DOSING + n,
        )

    # The path

    def _covariance(self) -> Matrix:
        n = len(self.x)
        carried = dict(zip(self.pairs, rows(at.FIRST_STATE + n, len(self.pairs)), strict=True))
        return flows.symmetric([[carried.get((i, j), ZERO) for j in range(n)] for i in range(n)])

    def _moments(self, mean: Vector, covariance: Matrix) -> dict[int, Expr]:
        return stored(at.FIRST_STATE, [*mean, *(covariance[i][j] for i, j in self.pairs)])

    def initial(self, own: OwnGuide | None) -> Program:
        n, noise = len(self.x), iter(self.noise)
        mean, covariance = [], [[ZERO] * n for _ in range(n)]
        for i, start in enumerate(self.starts):
            if not isinstance(start, Law):
                mean.append(start)
            elif self.pairs:
                mean.append(start.centre)
                covariance[i][i] = start.arguments[1] ** 2
            else:
                mean.append(start.from_normals([next(noise) for _ in range(start.normals)]))
        peaks = stored(at.FIRST_STATE + self.layout.n_moments, [0] * n)
        program = {**self._moments(mean, covariance), **peaks, at.STRIDE: as_expr(INF)}
        if own is None:
            return program
        forgotten = [[ZERO] * len(self.random)] * len(self.random)
        return {**program, **(own.open(self._random(mean)) if self.layout.has_random_start else own.carry(forgotten))}

    def flow(self, drift: Vector, own: OwnGuide | None, still: Container[Expr] = ()) -> Program:
        """Moves each lane to the time in `inputs`, or to its next event if that comes first."""
        n, clock = len(self.x), row(at.CLOCK)
        end = maximum(minimum(scalar(at.TIME), row(at.NEXT_EVENT)), clock)
        inflow = rows(self.layout.inflows, n)
        if all(f is ZERO for f in drift) and not self.pairs:
            return {at.CLOCK: end, **stored(at.FIRST_STATE, flows.plus(self.x, inflow, end - clock))}
        moving = [x for x in self.x if x not in still]
        matrix = self._linear(drift, moving)
        if matrix is None:
            self.layout, peaks = self.layout._replace(is_adaptive=1), at.FIRST_STATE + n
            stepper = flows.Rosenbrock(self.x, drift, self.floors)
            before = stepper.Progress(self.x, rows(peaks, n), row(at.STRIDE))
            tracked, tolerance = (self.random, _TRACING_TOLERANCE) if own else ([], scalar(at.TOLERANCE))
            after, transition = stepper.advance(before, inflow, clock, end - clock, as_expr(tolerance), tracked)
            moved = {at.CLOCK: end, at.STRIDE: after.stride, **stored(at.FIRST_STATE, after.states + after.peaks)}
            return {**moved, **own.carry(transition)} if own else moved
        source = flows.plus([truncate_roots(f) for f in substitute(drift, dict.fromkeys(moving, 0.0))], inflow)
        loadings = [[motion.get(x, ZERO) for motion in self.motions if self.pairs] for x in self.x]
        intensity = [[dot(a, b) for b in loadings] for a in loadings]
        transition, gain, noise = flows.exponential(matrix, source, intensity, end - clock)
        mean = flows.plus(flows.times(transition, self.x), gain)
        moved = {at.CLOCK: end, **self._moments(mean, flows.spread(transition, self._covariance(), noise))}
        if own is None:
            return moved
        columns = zip(self.x, flows.transpose(transition), strict=True)
        slopes = [self._random(own.slopes(mean, x) if x in still else column) for x, column in self._random([*columns])]
        return {**moved, **own.carry(flows.transpose(slopes))}

    def _splitting(self) -> tuple[Vector, Container[Expr], Vector | None]:
        """The drift between kicks, the states that it leaves to them, and the states after one."""
        h = scalar(at.STEP)
        if not self.layout.has_steps:
            return self.drift, (), None
        if self.variant.euler:
            moved = flows.plus(self.x, self.drift, h)
            for motion, z in zip(self.motions, self.noise, strict=False):
                moved = flows.plus(moved, [motion.get(x, ZERO) for x in self.x], sqrt(h) * z)
            return [ZERO] * len(self.x), (), [truncate_roots(x) for x in moved]
        relaxing = kicks.relaxing_modulators(self.x, self.drift, self.motions)
        others = [{} if relaxing.keys() & motion.keys() else motion for motion in self.motions]
        moved = kicks.kick(self.x, others, self.noise, h)
        for motion, z in zip(self.motions, self.noise, strict=False):
            for i, x in enumerate(self.x):
                if x in relaxing and x in motion:
                    moved[i] = kicks.relaxing_step(x, self.drift[i], relaxing[x], motion[x], z, h)
        return [ZERO if x in relaxing else f for x, f in zip(self.x, self.drift, strict=True)], relaxing, moved

    def steps(self) -> list[Program | None]:
        """The programs FLOW, INITIAL, MOVE (None where it is FLOW) and KICK, and the last three with tangents."""
        (drift, still, moved), own = self._splitting(), self.own
        move, kick = self.flow(drift, None, still), None if moved is None else stored(at.FIRST_STATE, moved)
        flow = self.flow(self.drift, None) if self.variant.euler else move
        plain = [flow, self.initial(None), None if flow is move else move, kick]
        if own is None:
            return [*plain, None, None, None]
        traced_kick = None if kick is None or moved is None else {**kick, **own.open(self._random(moved))}
        return [*plain, self.initial(own), self.flow(drift, own, still), traced_kick]

    # The guide

    def _is_multiplicative(self, x: Expr, drift: Expr) -> bool:
        """Whether noise scales the state, so that its logarithm is closer to Gaussian than it is."""
        own = [motion for motion in self.motions if x in motion]
        if own:
            return all(kicks.proportional_loading(x, motion) is not None for motion in own)
        decay = Algebra(self.x).derivative(drift, x)
        noisy = {state for motion in self.motions for state in motion}
        return bool(decay.leaves & noisy) and any(x in law.centre.leaves for law in self.laws)

    def guides(self) -> list[Program | None]:
        own: list[Program | None] = [self.own.steer(), self.own.look_back()] if self.own else [None, None]
        return shared_guide(self.layout, self.x, self.in_logs) + own

    # Doses and densities

    def dosing(self) -> list[Program | None]:
        defaults = dict(zip(DOSING_FIELDS, (0, 1, math.nan, math.nan), strict=True))
        rules = [state.dosing for state in self.spec.states]
        return [stored(at.LAG, list((defaults | dict(rule)).values())) if rule else None for rule in rules]

    def _weigh(self, log_density: Expr) -> dict[int, Expr]:
        before = row(at.LOG_WEIGHT)
        dead, undefined = before == -INF, log_density != log_density
        return {
            at.LOG_WEIGHT: where(dead | undefined, -INF, before + log_density),
            at.LOST: row(at.LOST) + (undefined & ~dead),
        }

    def observation(self, law: Law, censored: bool) -> list[Program | None]:
        """The programs that weigh an observation, describe it for the shared guide, and note it for a draw's own."""
        if censored and not (self.variant.censored and law.censorable):
            return [None] * at.PER_DENSITY
        y, features, update = scalar(at.VALUE), [truncate_roots(f) for f in law.features], {}
        if self.pairs:
            covariance, loading = self._covariance(), linear_coefficients(features[0], self.x) or []
            cross = flows.times(covariance, loading)
            variance = dot(loading, cross) + features[1] ** 2
            gain = [c * where(variance > 0, 1 / variance, 0) for c in cross]
            assert isinstance(law, Normal | LogNormal)
            mean = flows.plus(self.x, gain, law.transform(y) - features[0])
            update = self._moments(mean, [flows.plus(p, cross, -g) for p, g in zip(covariance, gain, strict=True)])
            features[1] = sqrt(maximum(variance, 0))
        density = Density(law, features, y, (scalar(at.LOWER), scalar(at.UPPER)) if censored else None)
        shape = [ZERO, ZERO]
        if self.noise:
            in_logs = [x for x, logs in zip(self.x, self.in_logs, strict=True) if logs]
            shape = [density.one_sidedness(self.x), density.skewness(in_logs)]
        return self._density({**update, **self._weigh(density.value)}, shape, density.described)

    def _density(self, weigh: Program, shape: Vector, described: list[tuple[Expr, Expr, Expr]]) -> list[Program | None]:
        padded = described + [(ZERO, ZERO, ZERO)] * (self.layout.n_features - len(described))
        describe = stored(self.layout.features, shape + [x for feature in padded for x in feature])
        return [weigh, describe, self.own.note(described) if self.own else None]

    def finish(self) -> Programs:
        table = [*self.steps(), *self.guides(), {at.DRAWN: normal_quantile(row(at.DRAWN))}, *self.dosing()]
        layout, spec = self.layout, self.spec
        for law in self.laws:
            table += self.observation(law, False) + self.observation(law, True)
        for block in spec.blocks:
            correction = block.log_correction
            programs = self._density(self._weigh(correction), [ZERO, ZERO], [(correction, as_expr(1), ZERO)])
            table += [None] * at.PER_DENSITY if block.df is None else programs

        # What stays the same along a path is computed once per draw, by the program INDIVIDUAL.
        def is_steady(expr: Expr) -> bool:
            return not expr.uses("state", "time", "row", "input", "carried")

        def reciprocal(expr: Expr) -> Expr:
            hoistable = expr.op == "div" and is_steady(expr.args[1]) and not is_steady(expr)
            return expr.args[0] * (1 / expr.args[1]) if hoistable else expr

        roots = rewrite([value for program in table if program for value in program.values()], reciprocal)
        steady = [part for part in largest_parts(roots, is_steady) if part.args]
        places = {TIME: scalar(at.TIME), **dict(zip(self.x, rows(at.FIRST_STATE, len(self.x)), strict=True))}
        values = [leaf("parameter", n) for n in spec.names] + [leaf("subgroup", n) for n in spec.subgroup_names]
        values += [leaf("covariate", column) for column in spec.columns]
        places |= {symbol: scalar(layout.values + i) for i, symbol in enumerate(values)}
        places |= {leaf("normal", name): row(layout.normals + i) for i, name in enumerate(spec.effect_names)}
        placed = iter(substitute(roots, places | dict(zip(steady, rows(layout.n_rows, len(steady)), strict=True))))
        final: list[Program | None] = [stored(layout.n_rows, substitute(steady, places))]
        for program in table:
            pairs = None if program is None else [(index, next(placed)) for index in program]
            final.append(None if pairs is None else {index: value for index, value in pairs if value is not row(index)})
        return Programs(layout._replace(n_rows=layout.n_rows + len(steady)), self.floors, final)
