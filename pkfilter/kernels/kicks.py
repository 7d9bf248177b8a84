"""The noise step: d states = diffusion dW over one step, in Itô's sense, with the drift held still.

Each Brownian motion acts in turn, by the most exact rule that its loadings allow:

- a loading that the motion does not change adds a normal number;
- one proportional to its own state multiplies it by a log-normal number, so the state keeps its sign;
- one proportional to the root of its own state follows Andersen's quadratic-exponential rule, which matches the mean
  and variance, never goes negative and can reach zero;
- one that is a fixed multiple of such a loading moves by that multiple, which conserves mass;
- anything else follows the Stratonovich flow for a Runge–Kutta step, and stops at zero if the loading vanishes there.
"""

from collections.abc import Mapping, Sequence

from pkfilter.kernels.algebra import Algebra, linear_coefficients
from pkfilter.kernels.flows import Vector, finite_or_zero, plus
from pkfilter.model.expression import ZERO, Expr, as_expr, substitute
from pkfilter.model.functions import abs, exp, expm1, log, log_ndtr, maximum, sqrt, truncate_roots, where
from pkfilter.model.spec import dot

Motion = Mapping[Expr, Expr]  # state → its loading on one Brownian motion


def proportional_loading(state: Expr, motion: Motion) -> Expr | None:
    """g, if the state's loading is g × state and the motion does not change g."""
    ratio = Algebra(list(motion)).ratio(motion[state], state)
    return None if ratio.leaves & set(motion) else ratio


def kick(states: Vector, motions: Sequence[Motion], normals: Sequence[Expr], h: Expr) -> Vector:
    """The states after every motion has acted for a time h."""
    current = states
    for motion, z in zip(motions, normals, strict=False):
        moved = {state: truncate_roots(value) for state, value in _act(motion, z, h).items()}
        current = substitute([moved.get(state, state) for state in states], dict(zip(states, current, strict=True)))
    return current


def _act(motion: Motion, z: Expr, h: Expr) -> dict[Expr, Expr]:
    moving = set(motion)
    increment = sqrt(h) * z
    positive = Algebra(list(motion), positive=True)
    moved: dict[Expr, Expr] = {}
    for x, loading in motion.items():
        if not loading.leaves & moving:
            moved[x] = x + loading * increment
        elif (g := proportional_loading(x, motion)) is not None:
            moved[x] = x * exp(g * increment - 0.5 * g * g * h)
        elif not (g := positive.ratio(loading, sqrt(x))).leaves & moving:
            moved[x] = _root_step(x, g * g * h, where(g < 0, -z, z))
    leaders = list(moved)
    for x in [state for state in motion if state not in moved]:
        for leader in leaders:
            if not (multiple := positive.ratio(motion[x], motion[leader])).leaves & moving:
                moved[x] = x + finite_or_zero(multiple) * (moved[leader] - leader)
    return moved if len(moved) == len(motion) else _stratonovich_step(motion, increment, h)


def _root_step(x: Expr, intensity: Expr, z: Expr) -> Expr:
    """A non-negative number with mean x and variance intensity × x."""
    psi = intensity / x
    c2 = psi / (2 - psi + sqrt(4 - 2 * psi))
    quadratic = x * (1 + sqrt(c2) * z) ** 2 / (1 + c2)
    survival = 2 / (psi + 1)
    exponential = x / survival * maximum(log(survival) - log_ndtr(-z), 0)
    share = 2 * psi - 2.5  # one rule fades into the other, since a jump would spoil the likelihood's differences
    blend = where(share < 1, quadratic + share * (exponential - quadratic), exponential)
    return where(x > 1e-300, where(share < 0, quadratic, blend), x)


def _stratonovich_step(motion: Motion, increment: Expr, h: Expr) -> dict[Expr, Expr]:
    x, loadings = list(motion), list(motion.values())
    algebra = Algebra(x)
    corrections = [finite_or_zero(dot([algebra.derivative(g, y) for y in x], loadings)) for g in loadings]
    field = plus([g * increment for g in loadings], corrections, -0.5 * h)
    slopes = [field]
    for fraction in (0.5, 0.5, 1):
        slopes.append(substitute(field, dict(zip(x, plus(x, slopes[-1], fraction), strict=True))))
    moved = {}
    for state, parts in zip(x, zip(*slopes, strict=True), strict=True):
        new = state + dot([1 / 6, 1 / 3, 1 / 3, 1 / 6], parts)
        vanishes = substitute([motion[state]], {state: 0})[0] == 0
        moved[state] = where(vanishes & (new * state < 0), 0, new)
    return moved


def relaxing_modulators(states: Vector, drift: Vector, motions: Sequence[Motion]) -> dict[Expr, Expr]:
    """The Ornstein–Uhlenbeck states that act nonlinearly on the others, with the coefficient of each in its drift.

    These take their drift within the kick, which samples them exactly and leaves them still during the flow.
    """
    algebra, found = Algebra(states), {}
    for x, f in zip(states, drift, strict=True):
        own = [motion for motion in motions if x in motion]
        slope = linear_coefficients(f, [x])
        alone = len(own) == 1 and len(own[0]) == 1 and not own[0][x].uses("state", "time")
        if alone and slope and f.leaves & set(states) <= {x} and not f.uses("time"):  # noqa: SIM102
            if any(algebra.derivative(other, x).uses("state") for other in drift):
                found[x] = slope[0]
    return found


def relaxing_step(x: Expr, drift: Expr, slope: Expr, loading: Expr, z: Expr, h: Expr) -> Expr:
    def integral(rate: Expr) -> Expr:
        """∫ exp(rate s) ds over the step."""
        return h if rate is ZERO else where(abs(rate * h) < 1e-300, h, expm1(rate * h) / rate)

    once = integral(slope)
    return x + drift * once + loading * sqrt(once * (1 + as_expr(0.5) * slope * once)) * z
