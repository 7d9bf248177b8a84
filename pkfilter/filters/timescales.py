"""How fast a model's paths forget their noise, read from the drift's Jacobian along a path."""

from typing import NamedTuple

import numpy as np

from pkfilter.data.binding import Binding
from pkfilter.data.timeline import Timeline, build_timeline
from pkfilter.errors import ModelError
from pkfilter.filters.grid import Floats, Grid, even_grid, graded_grid
from pkfilter.filters.launch import Launcher
from pkfilter.filters.paths import Paths, record_paths, subgroup_table, value_rows
from pkfilter.kernels.compiler import Compiled
from pkfilter.model.evaluate import evaluate_all

_RELAXATIONS = 6  # a burn-in of this many of the slowest time constants leaves 6e-6 of the variance out
_MOST_CYCLES = 5000


class Timescales(NamedTuple):
    """By recorded operation."""

    memory: Floats  # the shortest time constant among the states that noise reaches
    longest: Floats  # the longest, where a steady state needs it
    restless: Floats  # the time in which noise changes a state by its own size, or a drift by a factor of e


def still_paths(compiled: Compiled, timeline: Timeline, values: Floats, threads: int, normals: Floats) -> Paths:
    """With no noise, at each subject's `normals`, in every subgroup."""
    groups, n = len(subgroup_table(compiled.spec)), len(timeline.offsets) - 1
    still = even_grid(timeline, compiled.layout._replace(has_steps=0, has_random_start=0), 1e-3)
    return record_paths(
        Launcher(compiled, still, threads),
        value_rows(compiled.spec, values),
        np.tile(np.arange(n), groups),
        np.repeat(np.arange(groups), n),
        np.tile(normals, (groups, 1)),
    )


def measure(paths: Paths) -> Timescales:
    """The extremes over the paths of each subject."""
    spec = paths.binding.spec
    noisy = spec.random_states(starts=False)
    states = np.nan_to_num(paths.states, posinf=0, neginf=0)
    widths = 1e-3 * (np.abs(states) + 0.01)
    directions = np.eye(len(spec.states))[noisy][:, None]
    points = states + widths * np.concatenate([0 * directions[:1], directions, -directions])
    own = [spec.states[i] for i in noisy]
    intensities = [sum((loading**2 for _, loading in state.diffusion), 0 * state.drift) for state in own]
    results = evaluate_all([state.drift for state in own] + intensities, paths.lookup(states=points))
    table = np.stack([np.broadcast_to(result, points.shape[:2]) for result in results], axis=-1)
    k = len(noisy)
    middle, up, down, width = (
        table[:1, :, :k],
        table[1 : k + 1, :, :k],
        table[k + 1 :, :, :k],
        widths.T[noisy][..., None],
    )
    with np.errstate(all="ignore"):
        slopes = np.nan_to_num((up - down) / (2 * width), posinf=0, neginf=0)  # [by state, entry, of drift]
        memory = 1 / np.abs(np.einsum("iei->ei", slopes)).max(axis=1)
        bending = np.nan_to_num((up - 2 * middle + down) / width**2 / slopes, posinf=0, neginf=0)
        restless = 1 / np.nan_to_num(table[0, :, k:] * (bending**2).max(axis=2).T).max(axis=1)
        longest = 0 * memory
        if (paths.binding.table.ss == 1).any():
            # Noise that scales a state draws its paths together at the rate σ²/2, even where the drift is saturated.
            # Half of that counts, since some paths are much slower.
            squares = (table[1 : k + 1] - 2 * table[:1] + table[k + 1 :])[..., k:] / width**2
            slopes -= np.eye(k)[:, None] * np.nan_to_num(squares, posinf=0, neginf=0).clip(0) / 8
            longest = 1 / np.maximum(-np.linalg.eigvals(slopes.swapaxes(0, 1)).real.max(axis=1), 0)
    order = np.argsort(paths.rows, kind="stable").reshape(-1, len(subgroup_table(spec)))
    return Timescales(memory[order].min(axis=1), longest[order].max(axis=1), restless[order].min(axis=1))


def with_burn_in(timeline: Timeline, longest: Floats | float, weigh: bool) -> Timeline:
    """The timeline in which system noise acts before each steady-state row for several times `longest`."""
    binding: Binding = timeline.binding
    table = binding.table
    if not (table.ss == 1).any():
        return timeline
    burn_in = np.zeros(table.n_subjects)
    np.maximum.at(burn_in, timeline.subject[timeline.recorded], _RELAXATIONS * longest)
    endless = (table.ss == 1) & ~(burn_in[binding.subject] <= _MOST_CYCLES * np.where(table.ii > 0, table.ii, 1e9))
    if endless.any():
        raise ModelError(
            f"The steady state on {table.where(int(endless.argmax()))} has no distribution that can be reached within "
            f"{_MOST_CYCLES:,} doses: a state that system noise acts on does not return to a level."
        )
    record = np.zeros(len(table), bool)
    record[timeline.operations["row"][timeline.recorded]] = True
    return build_timeline(binding, weigh, record, np.where(np.isfinite(burn_in), burn_in, 0))


def simulation_grid(grid: Grid, scales: Timescales) -> Grid:
    """Steps so short that the moments of a path are right to about 0.2%, with no likelihood to check them against."""
    timeline = grid.timeline
    graded = graded_grid(grid, scales.memory, 24)
    restless = np.full(len(timeline.offsets) - 1, np.inf)
    np.minimum.at(restless, timeline.subject[timeline.recorded], scales.restless)
    span = timeline.operations["span"]
    longest = span * np.maximum(np.log(graded.taper) / np.minimum(graded.taper - 1, -1e-300), 1)
    wanted = np.minimum(longest / (0.05 * restless[timeline.subject]), 2000)
    return graded.with_steps(np.maximum(np.maximum(graded.steps, wanted), 4))
