"""Profiles and contours of the likelihood."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.interpolate import PchipInterpolator, make_interp_spline

from pkfilter.inference.profile_results import Contour, Profile
from pkfilter.report.figures import BLUE, GREY, ORANGE, RED, literal, panels

_MARKS = {"found": ("o", BLUE), "bound": ("s", GREY), "flat": ("^", ORANGE)}


def plot_profiles(profiles: Sequence[Profile]) -> Figure:
    figure, grid = panels(len(profiles), size=(5.0, 3.6) if len(profiles) == 1 else (3.8, 3.0))
    for axes, profile in zip(grid, profiles, strict=True):
        _draw_profile(axes, profile)
    for axes in grid[::3]:
        axes.set_ylabel("drop in log-likelihood")
    return figure


def _draw_profile(axes: Any, profile: Profile) -> None:
    table, name, ends, estimate = profile.table, literal(profile.name), np.array(profile.interval), profile.estimate
    values, drops = table["value"].to_numpy(), table["drop"].to_numpy()
    if np.isinf(values).any():  # df = ∞ has a place on the reciprocal scale
        name, values, ends, estimate = f"1 / {name}", 1 / values, 1 / ends[::-1], 1 / estimate
    good = np.isfinite(drops)
    points, first = np.unique(values[good], return_index=True)
    positive = points[points > 0]
    is_wide = points[0] >= 0 and len(positive) > 1 and positive[-1] > 50 * positive[0]
    if is_wide:
        axes.set_xscale("symlog", linthresh=positive[0], linscale=0.3)
    if len(points) > 1:
        # The signed root of the drop is nearly straight, so it interpolates well.
        scale = axes.xaxis.get_transform()
        places = scale.transform(points).ravel()
        roots = np.sign(points - estimate) * np.sqrt(np.maximum(drops[good][first], 0))
        dense = np.linspace(places[0], places[-1], 300)
        axes.plot(scale.inverted().transform(dense).ravel(), PchipInterpolator(places, roots)(dense) ** 2, color=BLUE)
    axes.errorbar(values, drops, 2 * table["mcse"].fillna(0).to_numpy(), fmt="o", color=BLUE, markersize=3.5)
    axes.plot(values[~good], np.zeros((~good).sum()), "x", color=RED)
    axes.axhline(profile.cutoff, color=GREY, linestyle="--", linewidth=1)
    left, right = axes.get_xlim()
    shown = np.clip(np.where(np.isnan(ends), points[[0, -1]], ends), left, right)
    axes.axvspan(*shown, color=BLUE, alpha=0.08, linewidth=0)
    sides = zip(profile.interval, profile.status, strict=True)
    texts = [f"{end:.4g}".replace("nan", "?") + f" ({status})" * (status != "found") for end, status in sides]
    axes.set_title(f"{100 * profile.level:g}%: {texts[0]} to {texts[1]}", fontsize="medium")
    axes.set(xlabel=name, xlim=(left, right), ylim=(-0.08 * profile.cutoff, 1.8 * profile.cutoff))


def plot_contour(contour: Contour) -> Figure:
    figure, (axes,) = panels(1, size=(5.0, 4.2))
    points, status = contour.table.iloc[:, :2].to_numpy(float), np.array(contour.status)
    edge = np.vstack([points, points[:1]])
    if (status == "found").all() and np.isfinite(edge).all():
        edge = make_interp_spline(np.linspace(0, 1, len(edge)), edge, bc_type="periodic")(np.linspace(0, 1, 300))
    axes.fill(*edge[np.isfinite(edge).all(axis=1)].T, color=BLUE, alpha=0.08, linewidth=0)
    if "flat" in status:
        edge[np.append(status, status[0]) == "flat"] = np.nan
    axes.plot(*edge.T, color=BLUE)
    for kind, (marker, colour) in _MARKS.items():
        if kind in status:
            axes.plot(*points[status == kind].T, marker, color=colour, markersize=4, label=kind)
    axes.plot(*contour.estimate, "+", color=RED, markersize=10, label="estimate")
    first, second = map(literal, contour.estimate.index)
    axes.set(xlabel=first, ylabel=second, title=f"{100 * contour.level:g}% likelihood contour")
    for column, set_scale in zip(points.T, (axes.set_xscale, axes.set_yscale), strict=True):
        if 0 < 50 * np.nanmin(column, initial=np.inf) < np.nanmax(column, initial=0):
            set_scale("log")
    axes.legend(frameon=False)
    return figure
