"""The schedules that a user's limits allow: each sample is a slot, which takes one of its candidate times."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pkfilter.data.arm import Time, make_schedule
from pkfilter.data.regimen import counted, finite
from pkfilter.errors import OptionError
from pkfilter.filters.grid import Floats

Choice = tuple[int, ...]  # positions among the candidates, ascending

MAX_CANDIDATES = 500
_PER_WINDOW = 9
_SPREAD = 8  # how many distant times a wide move tries
_NEAR = 2  # a narrow move tries this many on each side


@dataclass(frozen=True, eq=False)
class Slots:
    """`times` ascends. Slot i takes a position from `allowed[i]`, and no two slots take the same."""

    times: Floats
    allowed: tuple[tuple[int, ...], ...]
    spacing: float

    @classmethod
    def of(
        cls, current: Sequence[Time], candidates: Any, samples: int | None, windows: Any, keep: Any, spacing: float
    ) -> "Slots":
        """From the arguments of `optimize_design`. `current` is the design's own schedule."""
        if finite(spacing, "spacing=") < 0:
            raise OptionError(f"spacing= is the least time between samples, so it cannot be {spacing!r}.")
        kept = _moments(keep, "keep=")
        if windows is not None and (candidates is not None or samples is not None):
            raise OptionError("windows= takes one sample in each window. Leave out candidates= and samples=.")
        if windows is None and candidates is None and any(isinstance(time, tuple) for time in current):
            if samples is not None:
                raise OptionError("The design's windows take one sample each. With samples=, give candidates= too.")
            windows = current
        if windows is not None:
            ranges = [np.broadcast_to(time, 2) for time in _times(_as_windows(windows), "windows=")]
            groups = [list(np.unique(np.linspace(low, high, _PER_WINDOW))) for low, high in ranges]
            counts = [1] * len(groups)
            if not groups:
                raise OptionError("windows= needs at least one pair (earliest, latest).")
        else:
            grid = _moments(current if candidates is None else candidates, "candidates=")
            for time in set(kept) & set(grid):
                grid.remove(time)
            free = (len(current) if samples is None else counted(samples, "samples=")) - len(kept)
            if not 0 < free < len(grid):
                raise OptionError(
                    f"There is nothing to choose: {max(free, 0)} free samples, from {len(grid)} candidate times. Give "
                    "candidates= (a grid) and samples= (how many to take, with those in keep=), or windows=."
                )
            groups, counts = [grid], [free]
        groups, counts = groups + [[time] for time in kept], counts + [1] * len(kept)
        times, owner = np.concatenate(groups), np.repeat(np.arange(len(groups)), list(map(len, groups)))
        if len(times) > MAX_CANDIDATES:
            raise OptionError(f"There are {len(times):,} candidate times, and the limit is {MAX_CANDIDATES}.")
        order = np.argsort(times, kind="stable")
        allowed = [tuple(np.flatnonzero(owner[order] == group).tolist()) for group in range(len(groups))]
        return cls(times[order], tuple(a for a, n in zip(allowed, counts, strict=True) for _ in range(n)), spacing)

    def permits(self, choice: Iterable[int]) -> bool:
        ordered = sorted(choice)
        gaps = np.diff(self.times[ordered])
        return len(set(ordered)) == len(ordered) and bool((gaps >= self.spacing * (1 - 1e-9)).all())

    def start(self) -> Choice:
        """Times spread evenly over each slot's candidates or, if those are too close, packed from the earliest."""
        for packed in (False, True):
            chosen: list[int] = []
            for allowed in sorted(self.allowed, key=lambda own: (len(own) > 1, own[-1])):
                rank = (sum(i in allowed for i in chosen) + 0.5) / self.allowed.count(allowed)
                aim = 0 if packed else allowed[int(rank * len(allowed))]
                free = [i for i in allowed if self.permits([*chosen, i])]
                chosen += [min(free, key=lambda i: abs(i - aim))] if free else []
            if len(chosen) == len(self.allowed):
                return tuple(sorted(chosen))
        raise OptionError(f"Found no {len(self.allowed)} of these times that are {self.spacing:g} or more apart.")

    def moves(self, choice: Choice, moved: int, wide: bool, turn: int) -> list[Choice]:
        """The schedules with another time for the candidate `moved`: those near it and, if `wide`, some of the rest.

        Which of the rest changes with `turn`.
        """
        others = [i for i in choice if i != moved]
        allowed = next(own for own in self.allowed if moved in own)
        free = [i for i in allowed if i != moved and self.permits([*others, i])]
        tried = [i for i in free if i < moved][-_NEAR:] + [i for i in free if i > moved][:_NEAR]
        if wide and (distant := [i for i in free if i not in tried]):
            stride = -(-len(distant) // _SPREAD)
            tried += [distant[0], *distant[turn % stride :: stride], distant[-1]]
        return [tuple(sorted([*others, i])) for i in dict.fromkeys(tried)]


def _as_windows(windows: Any) -> Any:
    """In windows=, a pair is a window in any brackets."""
    return [tuple(each) if np.ndim(each) == 1 else each for each in windows] if np.iterable(windows) else windows


def _times(given: Any, what: str) -> tuple[Time, ...]:
    if not np.iterable(given) or isinstance(given, str | dict):
        raise OptionError(f"{what} takes a list, not {given!r}.")
    given = list(given)
    return make_schedule({None: given})[None] if given else ()


def _moments(given: Any, what: str) -> list[float]:
    times = _times(given, what)
    if any(isinstance(time, tuple) for time in times):
        raise OptionError(f"{what} takes single times. Windows go in windows=.")
    return [time for time in times if not isinstance(time, tuple)]
