"""Plots of residuals and of predictive checks."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.special import betaincinv, ndtri

from pkfilter.diagnostics.bins import AXES, bin_numbers
from pkfilter.diagnostics.predictive import CENSORED, PredictiveCheck
from pkfilter.diagnostics.residuals import Residuals
from pkfilter.report.figures import BLUE, GREY, ORANGE, RED, literal, panels


def scatter_values(axes: Any, x: Any, y: Any, censored: Any, colour: str = GREY) -> None:
    """Points that fade as they crowd. Censored ones are orange triangles."""
    x, y, censored = np.asarray(x), np.asarray(y), np.asarray(censored) != 0
    style = {"s": 11, "linewidths": 0, "alpha": float(np.clip(12 / np.sqrt(len(x) + 1), 0.1, 1)), "zorder": 2}
    axes.scatter(x[~censored], y[~censored], color=colour, rasterized=len(x) > 2000, **style)
    if censored.any():
        axes.scatter(x[censored], y[censored], color=ORANGE, marker="v", label="censored", **style | {"s": 18})


def open_early_times(axes: Any, times: Any) -> None:
    """A square-root axis, where the times crowd near zero."""
    if np.min(times) >= 0 and np.median(times) < 0.3 * np.max(times):
        axes.set_xscale("function", functions=(lambda t: np.sign(t) * np.sqrt(np.abs(t)), lambda s: s * np.abs(s)))
        axes.set_xlim(0, 1.04 * np.max(times))
        axes.set_xticks([float(f"{t:.1g}") for t in np.max(times) * np.array([0, 0.01, 0.05, 0.2, 0.4, 0.7])])
        axes.xaxis.set_major_formatter("{x:g}")


def shared_legend(figure: Figure) -> None:
    """One legend below the panels, with each label once."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        entries |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    columns = max(int(figure.get_figwidth() // 2), 1)
    figure.legend(list(entries.values()), list(entries), loc="outside lower center", ncols=columns, frameon=False)


def plot_residuals(result: Residuals) -> Figure:
    groups = result.table.assign(TIME=result.times).groupby("endpoint", sort=False)
    figure, grid = panels(3 * groups.ngroups)
    for i, (name, rows) in enumerate(groups):
        over_time, over_prediction, quantiles = grid[3 * i : 3 * i + 3]
        _against(over_time, rows["TIME"], rows, AXES[result.axis])
        _against(over_prediction, rows["PRED"], rows, "PRED")
        open_early_times(over_time, rows["TIME"])
        over_time.set_ylabel(f"residual of {literal(name)}")
        ordered, n = rows.sort_values("residual"), len(rows)
        rank = np.arange(1, n + 1)
        expected = ndtri((rank - 0.5) / n)
        band = [ndtri(betaincinv(rank, n + 1 - rank, p)) for p in (0.025, 0.975)]
        quantiles.fill_between(expected, *band, color=BLUE, alpha=0.15, linewidth=0, label="95% under the model")
        quantiles.plot(expected, expected, color=BLUE, linewidth=1)
        scatter_values(quantiles, expected, ordered["residual"], ordered["CENS"])
        quantiles.set_xlabel("standard normal quantile")
    figure.suptitle(result.kind)
    shared_legend(figure)
    return figure


def _against(axes: Any, x: pd.Series, rows: pd.DataFrame, label: str) -> None:
    axes.axhspan(-1.96, 1.96, color=BLUE, alpha=0.08, linewidth=0)
    axes.axhline(0, color=BLUE, linewidth=1)
    scatter_values(axes, x, rows["residual"], rows["CENS"])
    cells = rows.assign(x=x).groupby(bin_numbers(x.to_numpy()))
    style = {"color": RED, "marker": "o", "markersize": 3, "linewidth": 1.2, "label": "bin mean ± 2 SE", "zorder": 3}
    axes.errorbar(cells["x"].median(), cells["residual"].mean(), 2 / np.sqrt(cells.size()), **style)
    axes.set_xlabel(label)


def plot_predictive_check(result: PredictiveCheck, log: bool) -> Figure:
    table = result.table.assign(share=result.table["statistic"].isin(CENSORED.values()))
    groups = table.groupby(["endpoint", "stratum", "share"], sort=False)
    figure, grid = panels(groups.ngroups, 2 if table["share"].any() else 3, (4.8, 3.5))
    for axes, ((endpoint, stratum, share), rows) in zip(grid, groups, strict=True):
        for statistic, line in rows.groupby("statistic", sort=False):
            _band(axes, line, ORANGE if share else RED if statistic == "50%" else BLUE, result.level)
        is_share = share or (rows["statistic"] == "share of 1").all()
        if not is_share:
            points = result.points[(result.points["endpoint"] == endpoint) & (result.points["stratum"] == stratum)]
            scatter_values(axes, points["time"], points["value"], points["CENS"])
            axes.set_yscale("log" if log else "linear")
        open_early_times(axes, table["last"][table["endpoint"] == endpoint])
        what = f"{literal(endpoint)}: {', '.join(rows['statistic'].unique())}"
        axes.set(xlabel=AXES[result.axis], ylabel=what, title="" if stratum == "all" else literal(stratum))
    figure.suptitle("Prediction-corrected predictive check" if result.corrected else "Visual predictive check")
    shared_legend(figure)
    return figure


def _band(axes: Any, line: pd.DataFrame, colour: str, level: float) -> None:
    label = f"simulated, {level:.0%} band"
    if len(line) > 1:
        axes.fill_between(line["time"], line["low"], line["high"], color=colour, alpha=0.2, linewidth=0, label=label)
    else:
        axes.vlines(line["time"], line["low"], line["high"], color=colour, alpha=0.2, linewidth=20, label=label)
    axes.plot(line["time"], line["observed"], color="black", linewidth=1.1, marker=".", label="observed", zorder=3)
    if len(outside := line[line["outside"]]):
        style = {"s": 60, "facecolors": "none", "edgecolors": RED, "label": "outside its band", "zorder": 4}
        axes.scatter(outside["time"], outside["observed"], **style)
