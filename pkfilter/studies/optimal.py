"""`optimize_design`: the sampling times that give the most information."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from pkfilter.data.arm import Time
from pkfilter.data.design import Design
from pkfilter.data.regimen import finite
from pkfilter.display import Tabular
from pkfilter.errors import OptionError
from pkfilter.model.spec import Spec
from pkfilter.progress import Progress
from pkfilter.studies.exchange import Exchange, difference
from pkfilter.studies.expected import Information, simulate_scores, summarise
from pkfilter.studies.scores import Scorer
from pkfilter.studies.slots import Slots


@dataclass(frozen=True, eq=False, repr=False)
class OptimalDesign(Tabular):
    """The best `times` found, and the `design` that has them.

    `information` is that of the new design and `before` that of the one given, both from subjects that the search did
    not see. `efficiency` is how many subjects of the given design one of the new is worth, by the criterion; it is NaN
    where either leaves a parameter of the criterion unidentified.
    """

    times: tuple[float, ...]
    design: Design
    information: Information
    before: Information
    efficiency: float
    efficiency_mcse: float
    table: pd.DataFrame
    parameters: tuple[str, ...] | None  # None for the D criterion
    candidates: tuple[float, ...]
    schedules: int  # the number that were tried
    spec: Spec
    seed: int

    def heading(self) -> str:
        aim = "the D criterion" if self.parameters is None else ", ".join(self.parameters)
        times = ", ".join(f"{time:g}" for time in self.times)
        return f"Best times for {aim}: {times} ({self.schedules} schedules tried; seed {self.seed})"

    def remarks(self) -> list[str]:
        gain = f"Efficiency against the given design: {self.efficiency:.3f} ± {self.efficiency_mcse:.3f}."
        return [gain] * math.isfinite(self.efficiency) + self.information.remarks()

    def plot(self) -> Any:
        """The times on the typical curve, and the relative standard errors before and after."""
        from pkfilter.report.study_plots import plot_optimal_design

        return plot_optimal_design(self)


def optimize_design(
    model: Any,
    design: Design,
    params: Mapping[str, float] | None = None,
    *,
    candidates: Iterable[float] | None = None,
    samples: int | None = None,
    windows: Iterable[tuple[float, float]] | None = None,
    keep: Iterable[float] = (),
    spacing: float = 0.0,
    parameters: str | Iterable[str] | None = None,
    arm: int | None = None,
    endpoint: str | int | None = None,
    fixed: Mapping[str, float] | None = None,
    effort: float = 1.0,
    **options: Any,
) -> OptimalDesign:
    """The design with its best sampling times, at the model's values with `params` in place of some.

    Args:
        candidates: The times to choose from; by default the design's own. A time listed twice may be taken twice.
        samples: How many to take, `keep` included; by default as many as the design has.
        windows: In place of those two, pairs (earliest, latest), each with one sample; by default the design's own.
        keep: Times that are always sampled.
        spacing: The least time between two samples.
        parameters: Those to estimate best, with the others unknown too (Ds). By default all (the D criterion).
        arm: The position of the one arm to change. By default all take the new times.
        endpoint: The one endpoint to change, as the design names it. By default each time samples all of an arm's.
        fixed: Parameters to take as known.
        effort: Scales the number of simulated subjects, from 0.1 to 100.

    The other options, and `seed`, are those of `pk.loglik`.
    """
    scorer = Scorer(model, params, fixed, options)
    if not isinstance(design, Design):
        raise OptionError(f"optimize_design changes the times of a pk.Design, but got {type(design).__name__}.")
    if not 0.1 <= finite(effort, "effort=") <= 100:
        raise OptionError(f"effort= is from 0.1 to 100, not {effort!r}.")
    design.with_subjects(1, arm)  # refuses an arm that the design lacks
    arms = list(range(len(design.arms))) if arm is None else [int(arm)]
    label, targets = None if endpoint is None else str(endpoint), _checked_parameters(scorer.spec, parameters)
    slots = Slots.of(_current_times(design, arms, label), candidates, samples, windows, keep, spacing)
    with Progress("optimize_design", "subjects") as progress:
        exchange = Exchange(scorer, _retimed(design, arms, label, slots.times), slots, arms, label, targets, progress)
        times = tuple(slots.times[list(exchange.search(effort))].tolist())
        best = _retimed(design, arms, label, times)
        new = simulate_scores(scorer, best, progress=progress)
        old = simulate_scores(scorer, design, progress=progress)
    after, before = (summarise(scorer, scores, design.n_subjects) for scores in (new, old))
    gain, error = difference(new, old, exchange.targets, paired=False)
    if {*after.unidentified, *before.unidentified} & set(targets or scorer.spec.names):
        gain = math.nan
    return OptimalDesign(
        times=times,
        design=best,
        information=after,
        before=before,
        efficiency=math.exp(gain),
        efficiency_mcse=math.exp(gain) * error,
        table=after.table.assign(rse_before=before.table["rse"]),
        parameters=None if targets is None else tuple(targets),
        candidates=tuple(slots.times.tolist()),
        schedules=exchange.n_schedules,
        spec=scorer.spec,
        seed=scorer.options.seed,
    )


def _checked_parameters(spec: Spec, parameters: str | Iterable[str] | None) -> list[str] | None:
    if parameters is None:
        return None
    many = isinstance(parameters, Iterable) and not isinstance(parameters, str)
    names = list(dict.fromkeys(map(str, parameters if many else [parameters])))
    if not names:
        raise OptionError("parameters= names none. Leave it out for the D criterion, which covers all.")
    if held := [name for name in names if spec.parameter(name).fixed]:
        raise OptionError(f"{held[0]} is fixed, so no schedule estimates it.")
    return names


def _current_times(design: Design, arms: list[int], endpoint: str | None) -> tuple[Time, ...]:
    """The longest of the schedules that will change."""
    schedules = [design.arms[position].times for position in arms]
    if endpoint is not None and not all(endpoint in schedule for schedule in schedules):
        raise OptionError(
            f"The design has no times for the endpoint {endpoint!r}. Give times by endpoint, as in "
            f"pk.Design({{{endpoint!r}: [1, 4], ...}})."
        )
    return max((times for each in schedules for key, times in each.items() if endpoint in (None, key)), key=len)


def _retimed(design: Design, arms: list[int], endpoint: str | None, times: Iterable[float]) -> Design:
    for position in arms:
        old = design.arms[position].times
        new = {key: list(times if (endpoint is None and own) or endpoint == key else own) for key, own in old.items()}
        design = design.with_times(new, position)
    return design
