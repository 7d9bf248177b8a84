"""Plots of expected information, of simulate-and-refit studies and of optimal times."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from pkfilter.data.design import Design
from pkfilter.filters.simulation import predict
from pkfilter.report.figures import BLUE, GREY, ORANGE, RED, literal, panels

if TYPE_CHECKING:
    from pkfilter.studies.expected import Information
    from pkfilter.studies.optimal import OptimalDesign
    from pkfilter.studies.performance import Study

_LARGEST_RSE = 1.5  # longer bars run off the axis


def plot_information(information: Information) -> Figure:
    figure, (bars, grid) = panels(2, size=(4.8, _height(information)))
    _precision_bars(bars, [("", information, BLUE)])
    errors, names = information.se.to_numpy(), list(map(literal, information.se.index))
    with np.errstate(invalid="ignore"):
        correlation = information.cov.to_numpy() / np.outer(errors, errors)
    grid.set_facecolor("0.8")  # shows where there is no correlation to give
    figure.colorbar(grid.imshow(correlation, cmap="RdBu_r", vmin=-1, vmax=1), shrink=0.8)
    grid.set_xticks(range(len(names)), names, rotation=90)
    grid.set_yticks(range(len(names)), names)
    grid.set_title("Correlation of the estimates")
    return figure


def _height(information: Information) -> float:
    return max(3.2, 1.4 + 0.3 * len(information.table))


def _precision_bars(axes: Any, series: list[tuple[str, Information, str]]) -> None:
    thickness = 0.8 / len(series)
    for i, (label, information, colour) in enumerate(series):
        table = information.table
        places, known = np.arange(len(table)) - 0.4 + thickness * (i + 0.5), np.isfinite(table["rse"]).to_numpy()
        errors = (table["rse"] * table["se_mcse"] / table["se"])[known]
        axes.barh(places[known], table["rse"][known], thickness, xerr=errors, color=colour, label=label, ecolor=GREY)
        for place, name in zip(places[~known], table.index[~known], strict=True):
            bound = "on its bound" if name in information.on_bound else "value is 0"
            reason = "not identified" if name in information.unidentified else bound
            axes.text(0.01, place, reason, color=colour, va="center", size=8, transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(table)), map(literal, table.index))
    axes.set(ylim=(len(table) - 0.5, -0.5), xlim=(0, min(axes.get_xlim()[1], _LARGEST_RSE)))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_title("Relative standard error")


def plot_optimal_design(result: OptimalDesign) -> Figure:
    """The curve is that of the first subject of the arm whose times were chosen, in the endpoint that they sample."""
    figure, (curve, bars) = panels(2, size=(4.8, _height(result.information)))
    chosen = list(result.times)
    arm, endpoint = next(
        (arm, key) for arm in result.design.arms for key, times in arm.times.items() if list(times) == chosen
    )
    dense = np.linspace(min(0, result.candidates[0]), result.candidates[-1], 300)
    times = np.unique([*dense, *result.candidates])
    single = Design.of([arm]).with_subjects(1).with_times({key: times if key == endpoint else [] for key in arm.times})
    frame = predict(result.spec, single)
    typical = frame.groupby("TIME")["PRED"].first()
    curve.plot(typical.index, typical, color=GREY, linewidth=1)
    for label, moments, style in (
        ("candidates", list(result.candidates), {"color": GREY, "marker": "|"}),
        ("chosen", chosen, {"color": BLUE, "zorder": 3}),
    ):
        curve.scatter(moments, np.interp(moments, typical.index, typical), label=label, **style)
    curve.set(title="Sampling times", xlabel="time", ylabel="typical value")
    curve.legend(frameon=False)
    _precision_bars(bars, [("given", result.before, ORANGE), ("optimised", result.information, BLUE)])
    bars.legend(frameon=False)
    return figure


def plot_study(study: Study) -> Figure:
    """A box for each design, under which is its coverage. The red line is the truth."""
    names, designs = list(study.estimates.columns), list(study.designs.index)
    figure, axes = panels(len(names) + bool(study.null), 4, (max(3.0, 0.9 * len(designs)), 2.8))
    for panel, name in zip(axes, names, strict=False):
        rows = study.table.xs(name, level="parameter")
        samples = [study.estimates.loc[design][name].to_numpy() for design in designs]
        panel.boxplot(
            [sample[np.isfinite(sample)] for sample in samples],
            widths=0.5,
            medianprops={"color": BLUE, "linewidth": 2},
            flierprops={"marker": ".", "markeredgecolor": GREY},
        )
        if np.isfinite(true := rows["true"].iloc[0]):
            panel.axhline(true, color=RED, linewidth=1)
        labels = map(_box_label, designs, rows["coverage"], samples)
        panel.set_xticks(range(1, len(designs) + 1), labels, size=8)
        panel.set_title(literal(name))
    if study.null:
        panel, table = axes[-1], study.designs
        panel.bar(range(len(designs)), table["power"], 0.5, yerr=table["power_mcse"], color=BLUE, ecolor=GREY)
        panel.axhline(1 - study.level, color=RED, linewidth=1)
        panel.set_xticks(range(len(designs)), [f"{literal(d)}\n{n} failed" for d, n in table["failed"].items()], size=8)
        null = ", ".join(f"{literal(name)} = {value:g}" for name, value in study.null.items())
        panel.set(ylim=(0, 1.05), xlim=(-0.5, len(designs) - 0.5), title=f"Power against {null}")
    return figure


def _box_label(design: str, coverage: float, sample: np.ndarray) -> str:
    lines = [literal(design), "" if pd.isna(coverage) else f"covers {coverage:.0%}"]
    infinite = np.isinf(sample).sum()
    return "\n".join(filter(None, [*lines, f"{infinite} at ∞" if infinite else ""]))
