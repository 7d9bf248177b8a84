"""`information`: the expected Fisher information of the marginal likelihood, and the precision that it predicts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.data.design import Design
from pkfilter.data.regimen import counted, finite
from pkfilter.data.table import EventTable
from pkfilter.display import Tabular
from pkfilter.errors import OptionError
from pkfilter.filters.grid import Floats
from pkfilter.inference.coordinates import Coordinates
from pkfilter.inference.uncertainty import Inverse, groups, invert
from pkfilter.progress import Progress
from pkfilter.studies.scores import Scorer, Scores, as_design

MAX_SIMULATIONS = 2_000_000
_LEAST, _BATCH = 1000, 4000  # simulated subjects: the fewest in all, and the most at once
_PRECISE = 0.0125  # the relative Monte Carlo error of the standard errors at which simulation stops
_WORK = 6e8  # or else this much work, which takes a second or two
_SINGULAR = 2e-4  # of the matrix scaled to a unit diagonal; the bias of the scores can reach a fraction of this
_FLAT = 1e-6  # one subject's information in an axis whose unit is about a factor of e
_SIGNIFICANT = 4.0  # information within this many standard errors of 0 is taken for noise
_WEAK = 0.5  # a standard error this large, along a direction whose unit is about a factor of e
_DETECTABLE = NormalDist().inv_cdf(0.95) + NormalDist().inv_cdf(0.8)  # in standard errors


@dataclass(frozen=True, eq=False, repr=False)
class Information(Tabular):
    """What a design can tell about the parameters.

    `table` has by parameter its `value`, the predicted `se` with its Monte Carlo error `se_mcse`, and `rse`. `matrix`
    and `cov` are on the parameters' own scales. `directions` has the principal axes of the uncertainty, worst first,
    as a standard error and each parameter's loading, roughly on the log scale. `detectable` has, for each parameter
    on a bound, the nearest value that a one-sided test at 5% tells from it with a power of 80%.
    """

    table: pd.DataFrame
    matrix: pd.DataFrame
    cov: pd.DataFrame
    directions: pd.DataFrame
    confounded: tuple[tuple[str, ...], ...]
    weak: tuple[tuple[str, ...], ...]  # the parameters of each direction that is identified, but poorly
    detectable: pd.Series
    subjects: int  # in the design
    simulations: int
    lost: int  # simulated subjects that had no likelihood
    seed: int

    @property
    def se(self) -> pd.Series:
        return self.table["se"].copy()

    @property
    def mcse(self) -> pd.Series:
        """The Monte Carlo error of `se`."""
        return self.table["se_mcse"].copy()

    @property
    def unidentified(self) -> tuple[str, ...]:
        return tuple(name for name in self.table.index if any(name in group for group in self.confounded))

    @property
    def on_bound(self) -> tuple[str, ...]:
        return tuple(self.detectable.index)

    def subjects_needed(self, rse: float = 0.2) -> pd.Series:
        """By parameter, the subjects that give this relative standard error, with the arms in the same proportions."""
        if finite(rse, "rse=") <= 0:
            raise OptionError(f"rse= is a positive fraction, such as 0.2 for 20%, not {rse!r}.")
        return np.ceil(self.subjects * (self.table["rse"] / rse) ** 2).rename("subjects")

    def heading(self) -> str:
        return f"Expected information in {self.subjects:,} subjects ({self.simulations:,} simulated; seed {self.seed})"

    def shown(self) -> pd.DataFrame:
        return self.table.assign(**{"subjects for 20%": self.subjects_needed().map("{:,.0f}".format)})

    def remarks(self) -> list[str]:
        lines = [
            f"The design {'cannot tell these apart' if len(group) > 1 else 'says nothing about'}: {', '.join(group)}."
            for group in self.confounded
        ]
        lines += [f"Weakly identified{' together' * (len(group) > 1)}: {', '.join(group)}." for group in self.weak]
        for name, value in self.detectable.items():
            reach = "No value" if math.isnan(value) else f"A value of about {value:.3g}"
            lines.append(f"{name} is on its bound. {reach} would be detected with a power of 80%.")
        if self.lost:
            lines.append(f"{self.lost:,} simulated subjects had no likelihood, and count as giving no information.")
        return lines

    def plot(self) -> Any:
        """The relative standard errors, and the correlations of the estimates."""
        from pkfilter.report.study_plots import plot_information

        return plot_information(self)


def information(
    model: Any,
    design: Any,
    params: Mapping[str, float] | None = None,
    *,
    fixed: Mapping[str, float] | None = None,
    simulations: int | None = None,
    **options: Any,
) -> Information:
    """The expected information in a design or an event table, at the model's values with `params` in place of some.

    It is the variance of simulated subjects' scores, with no linearisation. By default subjects are added until each
    standard error is known to 1.25%, or a few seconds' work is done; `simulations` sets their number instead. The
    parameters in `fixed` are taken as known. The other options, and `seed`, are those of `pk.loglik`.
    """
    scorer, design = Scorer(model, params, fixed, options), as_design(design)
    if simulations is not None and counted(simulations, "simulations=", 100) > MAX_SIMULATIONS:
        raise OptionError(f"simulations= is at most {MAX_SIMULATIONS:,}, not {simulations:,}.")
    with Progress("information", "subjects", simulations) as progress:
        return summarise(scorer, simulate_scores(scorer, design, progress, simulations), design.n_subjects)


def simulate_scores(
    scorer: Scorer, design: Design | EventTable, progress: Progress, simulations: int | None = None
) -> Scores:
    """The scores of about `simulations` subjects, or of as many as the default precision needs."""
    parts: list[Scores] = []
    left = simulations or _LEAST
    while True:
        size = left // math.ceil(left / _BATCH)
        parts.append(scorer.scores(scorer.simulated(design, size, len(parts))[0], len(parts)))
        progress.advance(len(parts[-1]))
        if simulations and (left := left - size):
            continue
        scores = Scores.join(parts)
        result = summarise(scorer, scores, design.n_subjects)
        left = min(int(len(scores) * (_WORK / scores.work - 1)), _BATCH)
        if simulations or left < _LEAST / 2 or not (result.mcse > _PRECISE * result.se).any():
            return scores


def inverse_of(scores: Scores) -> Inverse:
    """Inverts one subject's information. What the scores' noise could have produced counts as none."""
    matrix = scores.matrix
    informed = np.diag(matrix) > np.maximum(_FLAT, _SIGNIFICANT * scores.noise(np.eye(len(matrix))))
    matrix = matrix * np.outer(informed, informed)
    scales = informed / np.sqrt(np.where(informed, np.diag(matrix), 1))
    sizes, directions = np.linalg.eigh(matrix * np.outer(scales, scales))
    doubtful = sizes <= _SIGNIFICANT * scores.noise(directions * scales[:, None])
    return invert(matrix, max(_SINGULAR, 1.001 * sizes[doubtful].max(initial=0)), _FLAT)


def derivatives(scorer: Scorer) -> tuple[pd.DataFrame, np.ndarray]:
    """The free parameters' derivatives by axis, and the parameters for which those are infinite.

    That is a standard deviation at 0, or df at ∞. Its row is that of its own axis.
    """
    coordinates, spec = scorer.coordinates, scorer.spec
    x = coordinates.x(scorer.values)
    rows = pd.DataFrame(coordinates.jacobian(x), spec.names, coordinates.names)
    rows = rows[[not parameter.fixed for parameter in spec.parameters]].copy()
    steep = [
        axis.name
        for axis, at in zip(coordinates.axes, x, strict=True)
        if at == 0 and (axis.is_variance or spec.parameter(axis.name).role == "df")
    ]
    for name in steep:
        rows.loc[name] = 1.0 * (rows.columns == name)
    return rows, rows.index.isin(steep)


def summarise(scorer: Scorer, scores: Scores, subjects: int) -> Information:
    coordinates, inverse = scorer.coordinates, inverse_of(scores)
    rows, steep = derivatives(scorer)
    names, jacobian = list(rows.index), rows.to_numpy()
    affected = inverse.affects(jacobian)
    blind = affected.any(axis=1)
    infinite = blind | steep
    covariance = jacobian @ inverse.covariance @ jacobian.T / subjects
    covariance[infinite] = covariance[:, infinite] = np.nan
    covariance[infinite, infinite] = np.inf
    se = np.sqrt(np.diag(covariance))
    # A change dI moves the variance jᵀ I⁻¹ j by −vᵀ dI v, where v = I⁻¹ j.
    spread = scores.along(inverse.covariance @ jacobian.T).std(axis=0) / np.sqrt(len(scores)) / subjects
    values = pd.Series(scorer.values, scorer.spec.names)[names]
    with np.errstate(all="ignore"):
        columns = {"se": se, "se_mcse": np.where(infinite, np.nan, spread / (2 * se))}
        columns["rse"] = np.where(infinite, np.inf, se / np.abs(values))
    own = rows.index.isin(coordinates.names)  # the last share of a mixture has no axis
    lengths = np.maximum(np.linalg.norm(jacobian[own], axis=1), 1e-300)
    back = np.linalg.pinv(jacobian[own] / lengths[:, None]) / lengths * ~steep[own]
    directions = _directions(inverse, subjects, coordinates.names)
    return Information(
        table=pd.DataFrame({"value": values, **columns}).rename_axis("parameter"),
        matrix=pd.DataFrame(subjects * back.T @ scores.matrix @ back, coordinates.names, coordinates.names),
        cov=pd.DataFrame(covariance, names, names),
        directions=directions,
        confounded=groups(names, affected),
        weak=_weak(directions, [name for name, left_out in zip(names, infinite, strict=True) if left_out]),
        detectable=_detectable(coordinates, scorer.values, inverse, subjects),
        subjects=subjects,
        simulations=len(scores),
        lost=scores.lost,
        seed=scorer.options.seed,
    )


def _directions(inverse: Inverse, subjects: int, names: list[str]) -> pd.DataFrame:
    blind = inverse.blind.shape[1]
    basis = np.linalg.svd(inverse.blind)[0] if blind else np.eye(len(names))
    variances, turn = np.linalg.eigh(basis[:, blind:].T @ inverse.covariance @ basis[:, blind:] / subjects)
    loadings = np.hstack([basis[:, :blind], basis[:, blind:] @ turn[:, ::-1]]).T
    loadings *= np.sign(np.take_along_axis(loadings, np.abs(loadings).argmax(axis=1)[:, None], axis=1))
    errors = np.concatenate([np.full(blind, np.inf), np.sqrt(np.abs(variances[::-1]))])
    return pd.DataFrame(loadings, pd.Index(errors, name="se"), names)


def _weak(directions: pd.DataFrame, left_out: list[str]) -> tuple[tuple[str, ...], ...]:
    weak = directions[(directions.index > _WEAK) & np.isfinite(directions.index)]
    found = (tuple(n for n in weak.columns[row**2 > 0.1] if n not in left_out) for row in weak.to_numpy())
    return tuple(dict.fromkeys(filter(None, found)))


def _detectable(coordinates: Coordinates, values: Floats, inverse: Inverse, subjects: int) -> pd.Series:
    """NaN where no value within the bounds would be detected."""
    x, found = coordinates.x(values), {}
    blind = inverse.affects(np.eye(len(x)))
    for i, axis in enumerate(coordinates.axes):
        if x[i] in (axis.low, axis.high):
            distance = _DETECTABLE * math.sqrt(inverse.covariance[i, i] / subjects)
            if axis.is_variance:  # the likelihood is nearly linear in the variance, of which x is a logarithm
                distance = math.log1p(2 * distance) / 2
            moved = x[i] + (distance if x[i] == axis.low else -distance)
            inside = axis.low < moved < axis.high and not blind[i].any()
            value = coordinates.values(np.where(np.arange(len(x)) == i, moved, x))
            found[axis.name] = value[coordinates.spec.names.index(axis.name)] if inside else np.nan
    return pd.Series(found, dtype=float, name="detectable")
