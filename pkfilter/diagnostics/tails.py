"""The tail check: the same model with normal, Student-t and mixture effects of one covariance.

All three are scale mixtures of one normal vector, η = s × N(0, Ω) with E s² = 1. So every law takes the same normal
numbers and system noise, and only the scale s, which a block of effects shares, differs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtri, ndtr, stdtr

from pkfilter.data.binding import Binding, Indices
from pkfilter.data.regimen import counted, finite
from pkfilter.diagnostics.dosing import NO_MEANS, Ranges, checked_ranges, quantile_row
from pkfilter.diagnostics.heavy import degrees, exponentiated, law_name
from pkfilter.diagnostics.regimens import MAX_SUBJECTS, MEASURES, Regimen
from pkfilter.diagnostics.replicates import run_again
from pkfilter.display import Tabular
from pkfilter.errors import ModelError, OptionError
from pkfilter.filters.grid import Floats
from pkfilter.kernels.random import stream
from pkfilter.model.spec import Spec
from pkfilter.progress import Progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEVELS = [0.001, 0.01, 0.5, 0.99, 0.999]
_EXTREMES = 5


class ScaleLaw(NamedTuple):
    description: str
    scale: float  # of the law (of its narrow part, in a mixture), for an SD of 1
    beyond: float  # P(|η| > threshold × SD)
    quantile: Callable[[Floats], Floats]  # of s


@dataclass(frozen=True, eq=False, repr=False)
class TailCheck(Tabular):
    """`table` has a row for each quantity (effect, parameter, exposure) and law.

    It gives quantiles, and the share `beyond` the quantity's `limits`, with the least and the most over the seeds.
    `laws` has each effect's scale and exact tail share; `dependence` the share of subjects in which two effects are
    both beyond the threshold; `extremes` the subjects with the largest effects; `stability` each seed's own table.
    """

    table: pd.DataFrame
    laws: pd.DataFrame
    dependence: pd.DataFrame
    extremes: pd.DataFrame
    stability: pd.DataFrame
    subjects: pd.DataFrame
    limits: Ranges
    notes: tuple[str, ...]
    seed: int

    def heading(self) -> str:
        each = len(self.subjects) // self.subjects["law"].nunique()
        return f"Tails under three laws of one covariance, {each:,} subjects each; seed {self.seed}"

    def remarks(self) -> list[str]:
        return list(self.notes)

    def plot(self) -> Figure:
        """Each quantity's quantiles under each law, on a probability axis that opens up the tails."""
        from pkfilter.report.exposure_plots import plot_tails

        return plot_tails(self)


def tail_check(
    model: Any,
    regimen: Any = None,
    params: Mapping[str, float] | None = None,
    *,
    df: float | None = None,
    mixture: tuple[float, float] = (0.1, 3),
    threshold: float = 3,
    limits: Mapping[str, tuple[float | None, float | None]] | None = None,
    window: tuple[float, float] | None = None,
    covariates: Any = None,
    endpoint: str | None = None,
    subjects: int = 2000,
    seeds: int = 5,
    seed: int | None = None,
) -> TailCheck:
    """What the law of the effects does to the extreme subjects, with everything else held.

    Args:
        regimen: As in `pk.exposure`, with `window`, `covariates` and `endpoint`.
        df: Of the Student-t law. By default the model's own if it has one, else 4.
        mixture: (share, ratio): that share of the subjects has effects `ratio` times as wide as the others'.
        threshold: An effect is extreme beyond this many SDs. A parameter or an exposure is extreme beyond the
            quantiles that leave the same share outside under the normal law.
        limits: Plausible ranges to use instead, such as `{"cl": (0.5, 20), "auc": (None, 600)}`.
        subjects: For each law and each of the `seeds`, which are independent streams under the one `seed`.
    """
    plan = Regimen.of(model, regimen, params, window, covariates, endpoint, 40, seed)
    spec = plan.case.spec
    omegas = {name: spec.parameter(o).value for b in spec.blocks for name, o in zip(b.names, b.omegas, strict=True)}
    if not (omegas := {name: omega for name, omega in omegas.items() if omega}):
        raise ModelError("The model has no random effects, or they are all 0 at these values.")
    own = min(degrees(spec, block) for block in spec.blocks)
    laws = _laws((own if own < math.inf else 4) if df is None else df, mixture, threshold)
    parameters = [name + "_model" * (name in MEASURES) for name, expr in spec.individuals if expr.uses("effect")]
    quantities = [*omegas, *parameters, "auc", "cmax", "trough"]
    given = checked_ranges(limits, quantities, "limits")
    rounds = plan.rounds(subjects)
    if counted(seeds, "seeds") * subjects > MAX_SUBJECTS:
        raise OptionError(f"seeds × subjects is {seeds * subjects:,}, and the limit is {MAX_SUBJECTS:,}.")
    normal = replace(spec, blocks=tuple(replace(block, df=None) for block in spec.blocks))
    people = _simulate(replace(plan, case=replace(plan.case, spec=normal)), laws, rounds, seeds)

    side = laws["normal"].beyond / 2
    usual = people.loc[people["law"] == "normal", quantities].quantile([side, 1 - side])
    ranges = {name: (usual[name].iloc[0], usual[name].iloc[1]) for name in quantities}
    ranges |= {name: (-threshold * omega, threshold * omega) for name, omega in omegas.items()} | given
    stability = _summary(people, ranges, ["law", "seed"])
    spread = stability.groupby(["quantity", "law"])["beyond"].agg(least="min", most="max")
    exact = {
        (name, kind): (law.description, omega, omega * law.scale, law.beyond)
        for name, omega in omegas.items()
        for kind, law in laws.items()
    }
    sizes = people[list(omegas)].abs() / pd.Series(omegas)
    extremes = people.assign(largest_sd=sizes.max(axis=1)).sort_values("largest_sd", ascending=False)
    return TailCheck(
        table=_summary(people, ranges, ["law"]).join(spread),
        laws=pd.DataFrame(
            list(exact.values()),
            pd.MultiIndex.from_tuples(exact, names=["effect", "law"]),
            ["description", "sd", "scale", "beyond"],
        ),
        dependence=_dependence(sizes > threshold, people["law"]),
        extremes=extremes.groupby("law", observed=True)
        .head(_EXTREMES)
        .sort_values("law", kind="stable")
        .reset_index(drop=True),
        stability=stability,
        subjects=people,
        limits=ranges,
        notes=_notes(spec, laws, list(omegas), threshold, seeds, people),
        seed=plan.case.seed,
    )


def _laws(df: float, mixture: Any, threshold: float) -> dict[str, ScaleLaw]:
    if finite(df, "df") <= 2:
        raise OptionError(f"df must be above 2 for the covariance to exist, but it is {df:g}.")
    if finite(threshold, "threshold") <= 0:
        raise OptionError(f"threshold is a positive number of SDs, not {threshold:g}.")
    share, ratio = mixture if np.shape(mixture) == (2,) else (0, 0)
    if not (0 < finite(share, "A mixture's share") < 1 and finite(ratio, "A mixture's ratio") > 0):
        raise OptionError(f"mixture= is (share, ratio), with a share between 0 and 1, not {mixture!r}.")
    matched, narrow = math.sqrt(1 - 2 / df), (1 - share + share * ratio**2) ** -0.5
    mixed = (1 - share) * ndtr(-threshold / narrow) + share * ndtr(-threshold / narrow / ratio)
    return {
        "normal": ScaleLaw("normal", 1.0, 2 * ndtr(-threshold), np.ones_like),
        "student": ScaleLaw(
            f"Student-t, df = {df:.3g}",
            matched,
            2 * stdtr(df, -threshold / matched),
            lambda u: np.sqrt((df - 2) / chdtri(df, u)),
        ),
        "mixture": ScaleLaw(
            f"two normal laws, {100 * share:g}% of subjects {ratio:g} times as wide",
            narrow,
            2 * mixed,
            lambda u: narrow * np.where(u > 1 - share, ratio, 1),
        ),
    }


def _simulate(plan: Regimen, laws: dict[str, ScaleLaw], rounds: list[int], seeds: int) -> pd.DataFrame:
    case, frames = plan.case, []
    leaders, still = _leaders(case.binding), case.without_noise
    with Progress("tail check", "rounds", seeds * len(rounds)) as progress:
        for repeat, (number, replicates) in itertools.product(range(1, seeds + 1), enumerate(rounds)):
            purpose = ("tails", repeat, number)
            first = still.simulate(replicates, *purpose).paths
            uniform = np.random.default_rng(stream(case.seed, *purpose)).random(first.normals.shape)
            uniform = np.take_along_axis(uniform, np.repeat(leaders, replicates, axis=0), axis=1)
            for name, law in laws.items():
                paths = run_again(case.launcher, first, first.normals * law.quantile(uniform), case.seed, *purpose)
                frames.append(plan.measure(paths, plan.centres(paths)))
                frames[-1].insert(0, "seed", repeat)
                frames[-1].insert(0, "law", pd.Categorical([name] * len(uniform), list(laws)))
            progress.advance()
    return pd.concat(frames, ignore_index=True)


def _leaders(binding: Binding) -> Indices:
    """[subject, effect]: the first effect of the block and occasion that each effect belongs to."""
    leaders = np.zeros((binding.table.n_subjects, binding.n_effects.max()), np.int64)
    for slots, block in zip(binding.slots.T, binding.spec.blocks, strict=True):
        leaders[binding.subject[:, None], slots[:, None] + np.arange(len(block.names))] = slots[:, None]
    return leaders


def _summary(people: pd.DataFrame, ranges: Ranges, by: list[str]) -> pd.DataFrame:
    groups = list(people.groupby(by, observed=True))
    rows = {
        (name, *key): quantile_row(group[name], LEVELS) | {"beyond": 1 - group[name].between(*ends).mean()}
        for name, ends in ranges.items()
        for key, group in groups
    }
    return pd.DataFrame(list(rows.values()), pd.MultiIndex.from_tuples(rows, names=["quantity", *by]))


def _dependence(extreme: pd.DataFrame, law: pd.Series) -> pd.DataFrame:
    """For each pair of effects: the share of subjects in which both are extreme, and what independence would give."""
    rows = [
        (a, b, name, (group[a] & group[b]).mean(), group[a].mean() * group[b].mean())
        for a, b in itertools.combinations(extreme, 2)
        for name, group in extreme.groupby(law, observed=True)
    ]
    table = pd.DataFrame(rows, columns=["first", "second", "law", "both", "if_independent"])
    return table.set_index(["first", "second", "law"])


def _notes(
    spec: Spec, laws: dict[str, ScaleLaw], effects: list[str], threshold: float, seeds: int, people: pd.DataFrame
) -> tuple[str, ...]:
    notes = [
        f"{name}: {law.description}; scale {law.scale:.3g} × SD; exactly {law.beyond:#.3g} beyond {threshold:g} SD."
        for name, law in laws.items()
    ]
    notes.append(f"The model's own law: {'; '.join(dict.fromkeys(law_name(spec, block) for block in spec.blocks))}.")
    if infinite := exponentiated(spec, effects):
        notes.append(f"Under the Student-t law the mean of {', '.join(infinite)} is infinite. {NO_MEANS}")
    if undefined := int(people["auc"].isna().sum()):
        notes.append(f"{undefined:,} subjects were so extreme that their paths are undefined; they count as beyond.")
    return (*notes, f"least and most are the shares beyond the limits in each of {seeds} seeds.")
