"""`Study`: how well the fits of a study recovered the truth, with the Monte Carlo error of each figure.

No replicate is dropped. Shares are of all replicates, and one that failed has neither covered nor detected anything.
Bias and spread are over the fits that have an estimate, converged or not. A Wald interval cannot hold a bound,
so a truth on one has no coverage, and an estimate on one does not cover.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.display import Tabular
from pkfilter.studies.replicates import Experiment, Record

_RESAMPLES = 100


@dataclass(frozen=True, eq=False, repr=False)
class Study(Tabular):
    """A simulate-and-refit study. A column `x_mcse` is the Monte Carlo standard error of the column `x`.

    `table` is by design and parameter, and `designs` by design. `estimates` and `se` are by design and replicate, with
    a column for each parameter. So is `fits`, with `converged`, `failure`, `loglik`, the test's `statistic` and
    `pvalue`, and the `seed` that repeats the replicate in `pk.simulate` and `pk.fit`.
    """

    table: pd.DataFrame
    designs: pd.DataFrame
    estimates: pd.DataFrame
    se: pd.DataFrame
    fits: pd.DataFrame
    null: Mapping[str, float]
    level: float
    seed: int

    def heading(self) -> str:
        replicates = self.designs["replicates"].iloc[0]
        return f"Study of {replicates:,} replicates a design, with {100 * self.level:g}% intervals (seed {self.seed})"

    def shown(self) -> pd.DataFrame:
        shown = self.table[["true"]].copy()
        for name in ("bias", "rmse", "coverage", "on_bound"):
            shown[name] = list(map(_with_error, self.table[name], self.table[f"{name}_mcse"]))
        return shown

    def remarks(self) -> list[str]:
        lines, null = [], ", ".join(f"{name} = {value:g}" for name, value in self.null.items())
        for name, row in self.designs.iterrows():
            line = f"{name}: {row['failed']:.0f} of {row['replicates']:.0f} fits failed."
            if row["failed"]:
                failures = self.fits.loc[name, "failure"]
                line += f" Most often, {failures[failures != ''].mode()[0].rstrip('.')}."
            if null:
                line += f" Power to reject {null}: {_with_error(row['power'], row['power_mcse'])}."
            blind = self.table.loc[name, "unidentified"]
            if len(often := blind.index[blind > 0.1]):
                line += f" Often not identified, and then covered by an endless interval: {', '.join(often)}."
            lines.append(line)
        return lines

    def plot(self) -> Any:
        """Each parameter's estimates by design, and the power."""
        from pkfilter.report.study_plots import plot_study

        return plot_study(self)


def _with_error(value: float, error: float) -> str:
    return "" if math.isnan(value) else f"{value:.3g} ± {error:.2g}" if math.isfinite(error) else f"{value:.3g}"


def assess(experiment: Experiment, records: list[Record], subjects: Mapping[str, int]) -> Study:
    """`records` are in the order of the designs in `subjects`, and of the replicates."""
    free = [parameter for parameter in experiment.fitted.parameters if not parameter.fixed]
    index = pd.MultiIndex.from_tuples([(r["design"], r["replicate"]) for r in records], names=["design", "replicate"])

    def by_parameter(part: str) -> pd.DataFrame:
        rows = [[*map(float, record.get(part, [math.nan] * len(free)))] for record in records]
        return pd.DataFrame(rows, index, [parameter.name for parameter in free])

    parts = {part: by_parameter(part) for part in ("estimate", "se", "low", "high", "on_bound")}
    by_design = {name: [record for record in records if record["design"] == name] for name in subjects}
    tests = {name: _power(own, experiment.level, bool(experiment.null)) for name, own in by_design.items()}
    columns = {
        "converged": [record["failure"] is None for record in records],
        "failure": [record["failure"] or "" for record in records],
        **{name: _column(records, name) for name in ("loglik", "statistic")},
        "pvalue": np.concatenate([pvalues for pvalues, _ in tests.values()]),
        "seed": [experiment.options_of(record["replicate"]).seed for record in records],
    }
    fits = pd.DataFrame(columns, index)
    truth = {parameter.name: parameter.value for parameter in experiment.truth.parameters}
    rows, designs = {}, {}
    for name, count in subjects.items():
        own = fits.loc[name]
        for parameter in free:
            values, errors, low, high, bound = (part.loc[name][parameter.name].to_numpy() for part in parts.values())
            true = truth.get(parameter.name, math.nan)
            covered = own["converged"].to_numpy() & (low <= true) & (true <= high)
            rows[name, parameter.name] = {
                **_accuracy(values[~np.isnan(values)], true),
                "median_se": pd.Series(errors).dropna().median(),
                **_share("coverage", covered, parameter.lower < true < parameter.upper),
                **_share("on_bound", bound == 1),
                **_share("unidentified", np.isinf(errors)),
            }
        designs[name] = {
            "subjects": count,
            "replicates": len(own),
            "failed": int((~own["converged"]).sum()),
            **_share("converged", own["converged"].to_numpy()),
            **tests[name][1],
        }
    return Study(
        table=pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows, names=["design", "parameter"])),
        designs=pd.DataFrame(designs.values(), pd.Index(list(designs), name="design")),
        estimates=parts["estimate"],
        se=parts["se"],
        fits=fits,
        null=experiment.null,
        level=experiment.level,
        seed=experiment.options.seed,
    )


def _accuracy(values: np.ndarray, true: float) -> dict[str, float]:
    """The errors of the SD and the RMSE follow from those of their squares, so they do not assume normal estimates."""
    n, sample = len(values), pd.Series(values)
    with np.errstate(all="ignore"):
        squares, sd = (sample - true) ** 2, np.float64(sample.std())
        rmse = np.sqrt(squares.mean(skipna=False))
        return {
            "true": true,
            "median": sample.median(),
            "bias": sample.mean() - true,
            "bias_mcse": sd / np.sqrt(n) if math.isfinite(true) else math.nan,
            "sd": sd,
            "sd_mcse": ((sample - sample.mean()) ** 2).sem() / (2 * sd) if sd else 0.0,
            "rmse": rmse,
            "rmse_mcse": squares.sem() / (2 * rmse) if rmse else 0.0,
        }


def _share(name: str, events: np.ndarray, defined: bool = True) -> dict[str, float]:
    """The error takes half an event more of each kind, since a share of 0 or 1 is not known exactly."""
    share, smoothed = events.mean(), (events.sum() + 0.5) / (len(events) + 1)
    error = math.sqrt(smoothed * (1 - smoothed) / len(events))
    return {name: share if defined else math.nan, f"{name}_mcse": error if defined else math.nan}


def _power(records: list[Record], level: float, is_tested: bool) -> tuple[np.ndarray, dict[str, float]]:
    """The p-values of one design, and the share that reject.

    A bootstrap within each replicate would cost a hundred times the study. So each gives one statistic under its own
    fitted null, and all are judged against that pool: the "warp-speed" bootstrap. A failed one reaches every statistic.
    """
    size = round(1 - level, 12)
    pvalues, statistics = (_column(records, name) for name in ("pvalue", "statistic"))
    pool = _column([record for record in records if "null_statistic" in record], "null_statistic")
    if not len(pool):
        return pvalues, _share("power", pvalues < size, is_tested)

    def against(pool: np.ndarray) -> np.ndarray:
        reached = len(pool) - np.searchsorted(np.sort(pool), statistics)  # NaN sorts last
        return np.where(np.isnan(statistics), np.nan, (reached + 1) / (len(pool) + 1))

    power = _share("power", against(pool) <= size)
    resampled = np.random.default_rng(0).choice(pool, (_RESAMPLES, len(pool)))
    from_pool = np.std([(against(each) <= size).mean() for each in resampled])
    return against(pool), power | {"power_mcse": math.hypot(power["power_mcse"], from_pool)}


def _column(records: list[Record], name: str) -> np.ndarray:
    return np.array([float(record.get(name, math.nan)) for record in records])
