"""Plots of each subject's effects, path and system noise."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.special import stdtrit

from pkfilter.diagnostics.bins import AXES
from pkfilter.diagnostics.effects import IndividualEffects
from pkfilter.diagnostics.pushes import SystemNoise
from pkfilter.diagnostics.smoothing import SmoothedPaths
from pkfilter.report.diagnostic_plots import open_early_times, scatter_values, shared_legend
from pkfilter.report.figures import BLUE, GREY, ORANGE, RED, literal, panels

_MOST_LABELS = 20


def broken(time: Any, *lines: Any) -> list[Any]:
    """The arrays with a gap wherever the clock restarts."""
    restarts = np.flatnonzero(np.diff(np.asarray(time)) < 0) + 1
    return [np.insert(np.asarray(line, float), restarts, np.nan) for line in (time, *lines)]


def plot_effects(result: IndividualEffects) -> Figure:
    table = result.table
    figure, grid = panels(len(result.columns) + len(result.subgroups))
    for axes, (name, columns) in zip(grid, result.columns.items(), strict=False):
        means, sds = (table[[column + end for column in columns]].to_numpy().ravel() for end in ("", "_sd"))
        order = np.argsort(means)[: np.isfinite(means).sum()]
        row, few = result.shrinkage.loc[name], len(order) <= _MOST_LABELS
        axes.axhspan(
            -2 * row["omega"], 2 * row["omega"], color=GREY, alpha=0.12, linewidth=0, label="population ± 2 SD"
        )
        axes.axhline(0, color=GREY, linewidth=0.8)
        style = {"color": BLUE, "fmt": "o", "markersize": 3.5 if few else 1.5, "elinewidth": 1 if few else 0.4}
        axes.errorbar(np.arange(len(order)), means[order], 2 * sds[order], label="subject ± 2 SD", **style)
        if few:
            axes.set_xticks(range(len(order)), map(literal, table.index.repeat(len(columns))[order]), fontsize=8)
        shrunk = f": shrinkage {row['shrinkage']:.0%}" if row["omega"] else ""
        axes.set_title(f"{literal(name)}{shrunk}\n{row['law']}", fontsize=10)
        axes.set_xlabel("subject" if few else "rank")
    for axes, name in zip(grid[len(result.columns) :], result.subgroups, strict=True):
        axes.hist(table[f"p_{name}"].clip(0, 1), np.linspace(0, 1, 11), color=BLUE)
        axes.set(xlabel=f"probability of {literal(name)}", ylabel="subjects")
    shared_legend(figure)
    return figure


def plot_paths(result: SmoothedPaths, quantity: str, subjects: list[Any], log: bool) -> Figure:
    figure, grid = panels(len(subjects), 4, (3.0, 2.3) if len(subjects) > 2 else (5.0, 3.5))
    paths, seen = result.table[result.table["quantity"] == quantity], result.observations
    for axes, subject in zip(grid, subjects, strict=True):
        own, points = paths[paths["ID"] == subject], seen[(seen["ID"] == subject) & (seen["endpoint"] == quantity)]
        time, low, median, high, quiet = broken(*(own[name] for name in ("TIME", "low", "median", "high", "quiet")))
        axes.fill_between(time, low, high, color=BLUE, alpha=0.25, linewidth=0, label=f"{result.level:.0%} band")
        axes.plot(time, median, color=BLUE, linewidth=1.3, label="smoothed path")
        if not own["median"].equals(own["quiet"]):
            axes.plot(time, quiet, color=ORANGE, linewidth=1, linestyle="--", label="with no system noise")
        scatter_values(axes, points["TIME"], points["DV"], points["CENS"], "black")
        axes.set_title(f"ID {literal(subject)}", fontsize=10)
        if log and (shown := own["median"][own["median"] > 0]).size:
            axes.set(yscale="log", ylim=(max(shown.min(), shown.max() * 1e-4) / 2, 2 * shown.max()))
    for axes in grid[-4:]:
        axes.set_xlabel("time")
    figure.supylabel(literal(quantity))
    shared_legend(figure)
    return figure


def plot_pushes(result: SystemNoise) -> Figure:
    groups = result.paths.groupby("state", sort=False)
    figure, grid = panels(groups.ngroups, 2, (6.5, 3.8))
    for axes, (state, paths) in zip(grid, groups, strict=True):
        subjects = paths.groupby("ID", sort=False)
        style = {"color": GREY, "linewidth": 0.7, "alpha": float(np.clip(2 / np.sqrt(subjects.ngroups), 0.05, 0.7))}
        for _, own in subjects:
            axes.plot(*broken(own["time"], own["push"]), label="subject", **style)
        axes.axhline(0, color="black", linewidth=0.8)
        rows = result.table[result.table["state"] == state]
        axes.plot(rows["time"], rows["push"], color=RED, marker="o", markersize=3, label=result.average)
        if rows["se"].notna().any():
            half = rows["se"] * stdtrit(rows["subjects"] - 1, 0.975)
            band = rows["push"] - half, rows["push"] + half
            axes.fill_between(rows["time"], *band, color=RED, alpha=0.2, linewidth=0, label="its 95% interval")
        open_early_times(axes, paths["time"])
        axes.set(xlabel=AXES[result.axis], ylabel=f"push on {literal(state)}")
    figure.suptitle("Where the system noise pushed the path")
    shared_legend(figure)
    return figure
