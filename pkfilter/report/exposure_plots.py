"""Plots of simulated populations: the split of their variance, their exposure and their tails."""

import itertools

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter
from scipy.special import ndtri

from pkfilter.diagnostics.dosing import Exposure
from pkfilter.diagnostics.tails import TailCheck
from pkfilter.diagnostics.variance import PARTS, VarianceSplit
from pkfilter.report.diagnostic_plots import shared_legend
from pkfilter.report.figures import BLUE, GREEN, GREY, ORANGE, RED, literal, panels
from pkfilter.report.individual_plots import broken

_COLOURS = (BLUE, ORANGE, GREEN, RED, GREY)
_TITLES = {"auc": "AUC", "cmax": "Cmax", "trough": "trough"}


def plot_variance_split(result: VarianceSplit) -> Figure:
    groups = result.table.dropna().groupby("endpoint", sort=False)
    figure, grid = panels(2 * groups.ngroups, 2, (4.8, 3.3))
    labels = ("between subjects", "system noise", "assay")
    for (name, rows), shares, sds in zip(groups, grid[::2], grid[1::2], strict=True):
        time, total, *parts = broken(rows["TIME"], rows["total"], *(rows[part] for part in PARTS))
        shares.stackplot(time, parts, colors=_COLOURS, labels=labels, alpha=0.85, linewidth=0)
        shares.set(xlabel="time", ylabel=f"share of the variance of {literal(name)}", ylim=(0, 1), xmargin=0)
        for part, colour in zip(parts, _COLOURS, strict=False):
            sds.plot(time, np.sqrt(part * total), color=colour)
        sds.plot(time, np.sqrt(total), color="black", linestyle="--", linewidth=1, label="total")
        sds.set(xlabel="time", ylabel=f"SD, on the {result.scale} scale", ylim=(0, None))
    shared_legend(figure)
    return figure


def plot_exposure(result: Exposure) -> Figure:
    figure, (course, *others) = panels(4, 2, (4.6, 3.1))
    probabilities = np.linspace(0.005, 0.995, 199)
    for name, colour in zip(result.attainment.index, itertools.cycle(_COLOURS), strict=False):
        rows, people = (frame[frame["regimen"] == name] for frame in (result.profiles, result.subjects))
        time = rows["TIME"] - rows["TIME"].iloc[0]
        course.fill_between(time, rows["low"], rows["high"], color=colour, alpha=0.18, linewidth=0)
        course.plot(time, rows["median"], color=colour, label=f" {literal(name)}")  # a leading _ would hide it
        for axes, measure in zip(others, _TITLES, strict=True):
            axes.plot(people[measure].quantile(probabilities), probabilities, color=colour)
    course.set(
        xlabel="time within the window", ylabel=f"{literal(result.endpoint)}: median and {result.level:.0%} range"
    )
    for axes, (measure, title) in zip(others, _TITLES.items(), strict=True):
        axes.set(xlabel=title, ylabel="share of subjects below", ylim=(0, 1))
        if measure in result.target:
            ends = result.target[measure]
            low, high = (end if np.isfinite(end) else edge for end, edge in zip(ends, axes.get_xlim(), strict=True))
            axes.axvspan(low, high, color=GREEN, alpha=0.12, linewidth=0, label="target")
    shared_legend(figure)
    return figure


def plot_tails(result: TailCheck) -> Figure:
    figure, grid = panels(len(result.limits), 3, (3.6, 2.7))
    groups = result.subjects.groupby("law", observed=True)
    descriptions = result.laws["description"].groupby("law").first()
    reach = max(min(1e-3, 10 / groups.size().min()), 1 / groups.size().min())
    tail = np.geomspace(reach, 0.5, 60)
    probabilities, ticks = np.concatenate([tail, 1 - tail[-2::-1]]), np.array([0.001, 0.05, 0.5, 0.95, 0.999])
    for axes, (name, limits) in zip(grid, result.limits.items(), strict=True):
        curves = [people[name].quantile(probabilities, interpolation="nearest") for _, people in groups]
        for (law, _), curve, colour in zip(groups, curves, _COLOURS, strict=False):
            axes.plot(ndtri(probabilities), curve, color=colour, label=descriptions[law])
        for limit in filter(np.isfinite, limits):
            axes.axhline(limit, color=GREY, linewidth=0.8, linestyle=":", label="limit")
        if min(curve.min() for curve in curves) > 0:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1.5, 0.4)))
        axes.set_xticks(ndtri(ticks), [f"{100 * p:g}" for p in ticks])
        axes.set(xlabel="percentile", ylabel=_TITLES.get(name, literal(name)))
    shared_legend(figure)
    return figure
