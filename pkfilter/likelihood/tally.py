"""Sums over independent replicates of draws, from which come a likelihood and its Monte Carlo error."""

from dataclasses import dataclass

import numpy as np

from pkfilter.data.binding import Indices
from pkfilter.filters.grid import Floats
from pkfilter.likelihood.sampling import Draws, pareto_k


@dataclass(frozen=True, eq=False)
class Tally:
    """By task, sums over independent replicates. Weights are relative to exp(`shift`)."""

    size: Indices  # draws in a replicate
    replicates: Indices
    shift: Floats
    sums: Floats  # [task, (means, squared means, logs of means, their squares, squared weights)]
    pareto_k: Floats
    lost: Floats

    @classmethod
    def empty(cls, n: int) -> "Tally":
        return cls(np.ones(n, np.int64), np.zeros(n, np.int64), np.zeros(n), np.zeros((n, 5)), np.zeros(n), np.zeros(n))

    @property
    def draws(self) -> Indices:
        return self.size * self.replicates

    @property
    def ess(self) -> Floats:
        return (self.sums[:, 0] * self.size) ** 2 / self.sums[:, 4]

    @property
    def variance(self) -> Floats:
        """Of the log of the mean. The spread of the replicates' logs takes over where a few replicates dominate."""
        n, (first, second, logs, squares, _) = self.replicates, self.sums.T
        spread = np.maximum(second * n / first**2 - 1, (squares - logs**2 / n) / n)
        return np.maximum(spread, 0) / np.maximum(n - 1, 1)

    @property
    def loglik(self) -> Floats:
        """The log of the mean weight, with the second-order correction for the bias of that log."""
        return self.shift + np.log(self.sums[:, 0] / self.replicates) + np.minimum(self.variance, 1) / 2

    def add(self, tasks: Indices, replicates: Indices, draws: Draws) -> None:
        """Takes in `draws`, which are so many further `replicates` of each of `tasks`."""
        size, log_weights = self.size[tasks], draws.log_weights
        count = size * replicates
        first = np.cumsum(count) - count
        top = np.maximum.reduceat(log_weights, first)
        shift = np.where(self.replicates[tasks] == 0, top, self.shift[tasks])
        with np.errstate(all="ignore"):
            weights = np.exp(np.minimum(log_weights - np.repeat(shift, count), 300))
        if not np.isfinite(shift).all():
            weights[np.repeat(~np.isfinite(shift), count)] = 1.0
        controls = np.where(np.repeat(np.isfinite(shift), count) & np.isfinite(draws.controls), draws.controls, 1.0)
        sizes = np.repeat(size, replicates)
        means, controls = (np.add.reduceat(x, np.cumsum(sizes) - sizes) / sizes for x in (weights, controls))
        # Defensive draws make even a perfect proposal's weights uneven. The controls share that error, and remove it.
        first_replicate = np.cumsum(replicates) - replicates
        level = np.repeat(
            np.add.reduceat(means, first_replicate) / np.add.reduceat(controls, first_replicate), replicates
        )
        means -= level * (controls - 1)
        logs = np.log(np.maximum(means, 1e-3 * level + 1e-300))
        self.sums[tasks, :4] += np.add.reduceat(np.stack([means, means**2, logs, logs**2], axis=1), first_replicate)
        self.sums[tasks, 4] += np.add.reduceat(weights**2, first)
        # The tail is judged on a run of draws whose length many tasks share.
        length = np.minimum(2 ** np.floor(np.log2(count)), 8192).astype(np.int64)
        for value in np.unique(length[count >= self.draws[tasks]]):
            alike = (length == value) & (count >= self.draws[tasks])
            self.pareto_k[tasks[alike]] = pareto_k(weights[first[alike, None] + np.arange(value)])
        self.shift[tasks] = shift
        self.replicates[tasks] += replicates
