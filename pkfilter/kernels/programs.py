"""A model's own small functions, as expressions on the rows and inputs of `layout`."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from pkfilter.kernels import flows, kicks
from pkfilter.kernels import layout as at
from pkfilter.kernels.algebra import Algebra, linear_coefficients
from pkfilter.kernels.flows import Matrix, Vector
from pkfilter.kernels.layout import Layout, Variant
from pkfilter.kernels.lowering import Program
from pkfilter.kernels.maths import clip
from pkfilter.model.expression import TIME, ZERO, Expr, as_expr, largest_parts, leaf, rewrite, substitute
from pkfilter.model.functions import abs, log, maximum, minimum, sqrt, truncate_roots, where
from pkfilter.model.laws import Custom, Law, LogNormal, Normal
from pkfilter.model.spec import DOSING_FIELDS, Spec, dot

INF = math.inf
_MOST_LINEAR_STATES = 12  # a matrix exponential costs n³; beyond this the sparse Rosenbrock steps are quicker


class Programs(NamedTuple):
    layout: Layout
    floors: list[float]  # for each state, the share of its peak below which its relative accuracy stops mattering
    table: list[Program | None]


def row(index: int) -> Expr:
    return leaf("row", index)


def rows(first: int, count: int) -> Vector:
    return [row(first + i) for i in range(count)]


def scalar(index: int) -> Expr:
    return leaf("input", index)


def stored(first: int, values: Sequence[Expr | float]) -> dict[int, Expr]:
    return {first + i: as_expr(value) for i, value in enumerate(values)}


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
        self.matrix = self._linear(self.drift, self.x)
        self.pairs = self._kalman_pairs() if variant.kalman and not variant.euler else []
        self.floors = [self._floor(x) for x in self.x]
        self.layout = self._layout()
        self.noise = rows(self.layout.noises, self.layout.n_noises)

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
        random = [i for i, x in enumerate(self.x) if x in self._reached_by_noise()]
        return [(i, j) for i in random for j in random if i <= j]

    def _reached_by_noise(self) -> set[Expr]:
        reached = {
            x for x, s in zip(self.x, self.spec.states, strict=True) if s.diffusion or isinstance(s.initial, Law)
        }
        for _ in self.x:
            reached |= {x for x, f in zip(self.x, self.drift, strict=True) if f.leaves & reached}
        return reached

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
        normals = inflows + n + 2 * n_noises + guided
        features = normals + len(spec.effect_names)
        values = at.FIRST_GUIDE + guided * (guided + n_noises + 1)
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
            inflows=inflows,
            noises=inflows + n,
            shifts=inflows + n + n_noises,
            normals=normals,
            features=features,
            n_rows=features + 3 * n_features,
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

    def initial(self) -> Program:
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
        return {**self._moments(mean, covariance), **peaks, at.STRIDE: as_expr(INF)}

    def flow(self, drift: Vector, still: Container[Expr] = ()) -> Program:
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
            after = stepper.advance(before, inflow, clock, end - clock, scalar(at.TOLERANCE))
            return {at.CLOCK: end, at.STRIDE: after.stride, **stored(at.FIRST_STATE, after.states + after.peaks)}
        source = flows.plus([truncate_roots(f) for f in substitute(drift, dict.fromkeys(moving, 0.0))], inflow)
        loadings = [[motion.get(x, ZERO) for motion in self.motions if self.pairs] for x in self.x]
        intensity = [[dot(a, b) for b in loadings] for a in loadings]
        transition, gain, noise = flows.exponential(matrix, source, intensity, end - clock)
        mean = flows.plus(flows.times(transition, self.x), gain)
        return {at.CLOCK: end, **self._moments(mean, flows.spread(transition, self._covariance(), noise))}

    def steps(self) -> tuple[Program, Program | None, Program | None]:
        """The programs FLOW, MOVE (None where it is FLOW) and KICK."""
        h = scalar(at.STEP)
        if not self.layout.has_steps:
            return self.flow(self.drift), None, None
        if self.variant.euler:
            moved = flows.plus(self.x, self.drift, h)
            for motion, z in zip(self.motions, self.noise, strict=False):
                moved = flows.plus(moved, [motion.get(x, ZERO) for x in self.x], sqrt(h) * z)
            pour = self.flow([ZERO] * len(self.x))
            return self.flow(self.drift), pour, stored(at.FIRST_STATE, [truncate_roots(x) for x in moved])
        relaxing = kicks.relaxing_modulators(self.x, self.drift, self.motions)
        others = [{} if relaxing.keys() & motion.keys() else motion for motion in self.motions]
        moved = kicks.kick(self.x, others, self.noise, h)
        for motion, z in zip(self.motions, self.noise, strict=False):
            for i, x in enumerate(self.x):
                if x in relaxing and x in motion:
                    moved[i] = kicks.relaxing_step(x, self.drift[i], relaxing[x], motion[x], z, h)
        drift = [ZERO if x in relaxing else f for x, f in zip(self.x, self.drift, strict=True)]
        return self.flow(drift, relaxing), None, stored(at.FIRST_STATE, moved)

    # The guide

    def _is_multiplicative(self, x: Expr, drift: Expr) -> bool:
        """Whether noise scales the state, so that its logarithm is closer to Gaussian than it is."""
        own = [motion for motion in self.motions if x in motion]
        if own:
            return all(kicks.proportional_loading(x, motion) is not None for motion in own)
        decay = Algebra(self.x).derivative(drift, x)
        noisy = {state for motion in self.motions for state in motion}
        return bool(decay.leaves & noisy) and any(x in law.centre.leaves for law in self.laws)

    def guide(self) -> list[Program | None]:
        """The programs STEER, STEER_EITHER and LOOK_AHEAD, on one kick's rows of `filters.guide.backward`."""
        k, size = len(self.noise), len(self.noise) + len(self.x)
        if not k:
            return [None] * 3
        centre, *block = ([scalar(at.FIRST_GUIDE + i * size + j) for j in range(size)] for i in range(size + k + 1))
        shifts, deviations = rows(self.layout.shifts, size + k), []
        for x, drift, middle in zip(self.x, self.drift, centre[k:], strict=True):
            in_logs = middle * log(maximum(x * (1 / middle), 1e-3))
            deviations.append(
                where(middle > 0, in_logs, x - middle) if self._is_multiplicative(x, drift) else x - middle
            )

        def steer(guides: int) -> Program:
            """Turns standard normal noise into that of each lane's guide, and adds its density under every guide."""
            offsets, noise = [ZERO] * k + deviations, list(self.noise)
            ratios = [row(at.LOG_RATIO + g) + scalar(at.GUIDE_LOG_SCALE + g) for g in range(guides)]
            for j in reversed(range(k)):
                means, reach = [], 8 + 2 * abs(centre[j])
                for g in range(guides):
                    root, sd = block[g * size + j], 1 / block[g * size + j][j]
                    mean = centre[j] + sd * (shifts[g * size + j] - dot(root[j + 1 :], offsets[j + 1 :]))
                    means.append(clip(flows.finite_or_zero(mean), -reach, reach))
                    noise[j] = where(row(at.GUIDE) > g, means[g] + sd * self.noise[j], noise[j])
                offsets[j] = noise[j] - centre[j]
                for g, mean in enumerate(means):
                    ratios[g] = ratios[g] + 0.5 * (noise[j] ** 2 - ((noise[j] - mean) * block[g * size + j][j]) ** 2)
            return {**stored(at.LOG_RATIO, ratios), **stored(self.layout.noises, noise)}

        slopes = [shift - 0.5 * dot(r[k:], deviations) for shift, r in zip(shifts[k:size], block[k:size], strict=True)]
        return [steer(1), steer(2), {at.TWIST: flows.finite_or_zero(dot(deviations, slopes))}]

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
        """The programs that weigh an observation and that give its features for the Gaussian approximation."""
        if censored and not (self.variant.censored and law.censorable):
            return [None, None]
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

        def density(values: Vector) -> Expr:
            return (
                law.log_between(scalar(at.LOWER), scalar(at.UPPER), values) if censored else law.log_density(y, values)
            )

        middle, known, described = density(features), law.information(y, features), []
        for i, (feature, scale) in enumerate(zip(features, law.scales(features), strict=True)):
            if not feature.uses("state", "normal", "row"):
                continue
            h = 1e-3 * scale
            up, down = (density([*features[:i], feature + step, *features[i + 1 :]]) for step in (h, -h))
            slope, bend = (up - down) / (2 * h), (2 * middle - up - down) / (h * h)
            curvature = (
                maximum(bend, 0) if censored else known[i] if isinstance(law, Custom) else maximum(bend, known[i])
            )
            described += [feature, flows.finite_or_zero(slope), flows.finite_or_zero(curvature)]
        return [{**update, **self._weigh(middle)}, self._features(described)]

    def _features(self, described: Sequence[Expr | float]) -> Program:
        return stored(self.layout.features, [*described, *[0] * (3 * self.layout.n_features - len(described))])

    def finish(self) -> Programs:
        table: list[Program | None] = [self.initial(), *self.steps(), *self.guide(), *self.dosing()]
        layout, spec = self.layout, self.spec
        for law in self.laws:
            table += self.observation(law, False) + self.observation(law, True)
        for block in spec.blocks:
            correction = block.log_correction
            table += [None, None] if block.df is None else [self._weigh(correction), self._features([correction, 1, 0])]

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
