"""Importance sampling of the effects and paths of many tasks at once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pkfilter.data.binding import Indices
from pkfilter.filters.grid import Floats
from pkfilter.filters.launch import NO_OUTPUT
from pkfilter.filters.paths import split_jobs, value_rows
from pkfilter.filters.records import GAINS, GIVEN, LANES, LINEAGES, LOST_PATHS, PROPOSED, Proposals
from pkfilter.likelihood.modes import Modes

_MOST_AT_ONCE = 2**21  # draws held in memory
_ITERATIONS = 12
_LONGEST_TAPE = 2**17  # rows, which then take 32 MB a thread
_JOB_WORK = 500_000  # lane-steps; longer jobs are split so that threads can share them
_JOB_PATHS = 512  # but each piece linearises again, which costs as much as 50 paths


@dataclass(frozen=True, eq=False)
class Draws:
    """The draws of each entry, joined. A replayed draw has a weight for each of its lineages."""

    log_weights: Floats
    controls: Floats  # see Output
    effects: Floats
    lineages: NDArray[np.int32]
    lineage_starts: Indices
    records: Floats
    lost: Floats  # by entry, the share of paths that became undefined
    gains: Floats  # by entry, how far the draws' last traces were from their likeliest paths, in log density


@dataclass(frozen=True, eq=False)
class Sampler:
    """How each entry of `modes` is sampled: its proposal, the strength of its guide and its particles per draw."""

    modes: Modes
    proposals: Proposals
    proposal: Indices
    strength: Floats
    particles: Indices
    passes: Indices  # the traces of each draw, where it has a guide of its own

    def take(self, entries: Indices) -> "Sampler":
        chosen = {name: getattr(self, name)[entries] for name in ("proposal", "strength", "particles", "passes")}
        return replace(self, modes=self.modes.take(entries), **chosen)

    def changed(self, entries: Indices, **new: Any) -> "Sampler":
        arrays = {name: getattr(self, name).copy() for name in new}
        for name, value in new.items():
            arrays[name][entries] = value
        return replace(self, **arrays)

    @property
    def is_irregular(self) -> NDArray[np.bool_]:
        """Whether a posterior may have kinks, or is so far from Gaussian that the guide fails or it needs a mixture."""
        needs_mixture = self.proposals.slots.max(axis=1) > 2
        return (self.strength < 1) | needs_mixture[self.proposal] | self.modes.problem.has_kinks

    def traces(self, entries: Any = slice(None)) -> Indices:
        """The passes that each draw takes for its own guide. With no effects the shared guide is already that."""
        modes = self.modes
        tape = modes.grid.n_steps[modes.subjects[entries]] * modes.problem.compiled.layout.n_segment_rows
        wanted = (self.particles[entries] == 1) & (modes.problem.d[modes.tasks[entries]] > 0)
        return self.passes[entries] * (wanted & (tape > 0) & (tape <= _LONGEST_TAPE))

    def cost(self, entries: Any = slice(None)) -> Indices:
        """The work of one draw."""
        return self.modes.launcher.cost[self.modes.subjects[entries]] * (self.particles[entries] + self.traces(entries))

    def draw(
        self,
        values: Floats,
        entries: Indices,
        keys: NDArray[np.uint64],
        size: Any,
        count: Any,
        *,
        variant: Any = 0,
        given: Floats | None = None,
        paired: bool = True,
        precision: float | None = None,
        keep: tuple[str, ...] = (),
        replay: tuple[NDArray[np.int32], Indices] | None = None,
    ) -> Draws:
        """`count` draws for each of `entries`, in independent replicates of `size`, at `values[variant]`.

        `given` holds the effects of each draw in place of the proposal. `keep` names further results of the draws.
        With a `precision`, each mode is first searched again at those values.
        `replay` is stored lineages and where each entry's start: those paths are weighed again, with no resampling.
        """
        modes, problem, launcher = self.modes, self.modes.problem, self.modes.launcher
        count = np.broadcast_to(count, entries.shape)
        first, total = np.cumsum(count) - count, int(count.sum())
        particles, paths = self.particles[entries], LINEAGES if replay else 1
        unguided = (self.strength[entries] == 0) & ((given is not None) | (problem.d[modes.tasks[entries]] == 0))
        jobs = launcher.jobs(
            modes.subjects[entries],
            values=variant * problem.n_groups + problem.group[modes.tasks[entries]],
            anchor=np.where(unguided | (given is not None and not problem.has_particles), -1, entries),
            path=modes.starts[entries],
            iterations=0 if precision is None else _ITERATIONS,
            precision=precision or 0.0,
            strength=self.strength[entries],
            traces=self.traces(entries),
            proposal=self.proposal[entries],
            source=PROPOSED if given is None else GIVEN,
            paired=paired,
            key=keys,
            stop=count,
            size=size,
            particles=particles,
            draws=first * paths,
        )
        out = NO_OUTPUT._replace(log_weights=np.empty(total * paths))
        if "controls" in keep:
            out = out._replace(controls=np.zeros(total))
        if given is not None or "effects" in keep:
            jobs["effects"] = first
            out = out._replace(effects=np.zeros((total, modes.effects.shape[1])) if given is None else given)
        if replay:
            jobs["replay"], jobs["lineages"], out = 1, replay[1], out._replace(lineages=replay[0])
        elif "lineages" in keep:
            lengths = count * jobs["epochs"] * LINEAGES
            jobs["lineages"], out = (
                np.cumsum(lengths) - lengths,
                out._replace(lineages=np.zeros(lengths.sum(), np.int32)),
            )
        if "records" in keep:
            lengths = count * paths * jobs["n_records"]
            jobs["records"] = np.cumsum(lengths) - lengths
            out = out._replace(records=np.empty((lengths.sum(), problem.compiled.layout.n_moments + 2)))
        unit = np.where(particles == 1, 4 * LANES, 1)
        work = launcher.cost[jobs["subject"]] * (paths if replay else particles) * unit
        pieces = split_jobs(jobs, unit * np.maximum(_JOB_WORK // work, -(-_JOB_PATHS // (unit * particles))))
        summaries = launcher.run(pieces, value_rows(problem.spec, values), modes.anchors, self.proposals, out)
        means = np.add.reduceat(summaries, np.flatnonzero(pieces["start"] == 0)).T / count
        kept = (out.effects, out.lineages, jobs["lineages"], out.records)
        return Draws(out.log_weights, out.controls, *kept, means[LOST_PATHS], means[GAINS])


def batches(count: Indices, *alike: NDArray[Any], most: int = _MOST_AT_ONCE) -> Iterator[Indices]:
    """Positions, in groups that fit in memory and that agree in each of the arrays `alike`."""
    order = np.lexsort(alike) if alike else np.arange(len(count))
    ends = np.diff((np.cumsum(count[order]) - count[order]) // most) != 0
    for array in alike:
        ends |= np.diff(array[order]) != 0
    if len(order):
        yield from np.split(order, np.flatnonzero(ends) + 1)


def normalised(log_weights: Floats) -> tuple[Floats, Floats]:
    """Along the last axis: the log of the mean weight, and the weights over that mean."""
    top = log_weights.max(axis=-1, keepdims=True)
    with np.errstate(all="ignore"):
        weights = np.exp(log_weights - top)
        weights[~np.isfinite(top[..., 0])] = 1.0
    mean = weights.mean(axis=-1, keepdims=True)
    weights *= 1 / mean
    return (top + np.log(mean))[..., 0], weights


def log_means(log_weights: Floats, count: Indices) -> Floats:
    """The log of the mean weight in each run of `count` draws."""
    if (count == count[0]).all():
        return normalised(log_weights.reshape(len(count), -1))[0]
    first = np.cumsum(count) - count
    top = np.maximum.reduceat(log_weights, first)
    with np.errstate(all="ignore"):
        means = np.add.reduceat(np.exp(log_weights - np.repeat(top, count)), first) / count
        return np.where(np.isfinite(top), top + np.log(means), top)


def capped(log_weights: Floats, count: Indices) -> tuple[Floats, Floats]:
    """`log_means`, with each weight bent down to at most √draws times the mean, and each weight's share of its run.

    An optimiser would otherwise seek out the parameters at which one lucky draw has a huge weight.
    """
    means = log_means(log_weights, count)
    usable, first = np.isfinite(means), np.cumsum(count) - count
    with np.errstate(all="ignore"):
        weights, level = np.exp(log_weights - np.repeat(means, count)), np.ones(len(count))
        for _ in range(3):
            bent = weights / np.sqrt(1 + weights**2 / np.repeat(count * level**2, count))
            level = np.add.reduceat(bent, first) / count
        return np.where(usable, means + np.log(level), means), np.nan_to_num(bent / np.repeat(level * count, count))


def pareto_k(weights: Floats) -> Floats:
    """The shape of each row's upper tail, by Zhang and Stephens' estimator. Above 0.7 a mean converges slowly."""
    n = weights.shape[1]
    tail = int(min(0.2 * n, 3 * np.sqrt(n), 300))
    if tail < 5:
        return np.zeros(len(weights))
    top = np.sort(np.partition(weights, n - tail - 1, axis=1)[:, n - tail - 1 :], axis=1)
    excess = top[:, 1:] - top[:, :1]
    with np.errstate(all="ignore"):
        spread = 1 - np.sqrt(16 / (np.arange(16) + 0.5))
        rates = 1 / excess[:, -1:] + spread / (3 * excess[:, int(tail / 4 - 0.5), None])
        shapes = np.log1p(-rates[:, :, None] * excess[:, None, :]).mean(axis=2)
        profile = tail * (np.log(-rates / shapes) - shapes - 1)
        rate = (normalised(np.nan_to_num(profile, nan=-np.inf))[1] * rates).mean(axis=1)
        shape = np.log1p(-rate[:, None] * excess).mean(axis=1)
    return np.where(np.isfinite(shape) & (excess[:, -1] > 1e-9), (tail * shape + 5) / (tail + 10), 0.0)
