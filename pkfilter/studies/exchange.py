"""Searches for the best schedule by moving one sample at a time.

Subjects are simulated once, at every candidate time, and a schedule is scored by hiding the other samples. Rival
schedules then share their subjects, so their differences have less Monte Carlo error than they do. The rivals for one
sample run a race: all get a few subjects, and those that may still be the best get more.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from pkfilter.data.binding import Indices
from pkfilter.data.design import Design
from pkfilter.data.table import EventTable
from pkfilter.filters.grid import Floats
from pkfilter.progress import Progress
from pkfilter.studies.expected import derivatives
from pkfilter.studies.scores import Scorer, Scores
from pkfilter.studies.slots import Choice, Slots

_WORK = 2e10  # for the whole search: about a minute
_STAGES = (1, 2, 6)  # the new subjects of each stage of a race, in blocks
_SURVIVORS = (4, 2, 1)
_BLOCKS_PER_SLOT = 120  # about what the races of one slot take, over all sweeps
_LEAST_BLOCK, _MOST_BLOCK = 150, 1500
_SWEEPS = 6
_RIDGE = 1e-4  # on the matrix scaled to a unit diagonal, so that singular schedules are poor and not undefined
_LEAST_INFORMATION = 1e-6


def criterion(scores: Scores, targets: Floats) -> tuple[float, Floats]:
    """−log det(J I⁻¹ Jᵀ) / rows, for J = `targets`; and each subject's influence on it, whose mean is its error."""
    matrix = scores.matrix
    scales = 1 / np.sqrt(np.maximum(np.diag(matrix), _LEAST_INFORMATION))
    sizes, directions = np.linalg.eigh(matrix * np.outer(scales, scales))
    root = scales[:, None] * directions / np.sqrt(np.maximum(sizes, 0) + _RIDGE)  # I⁻¹ = root rootᵀ
    basis, triangle = np.linalg.qr((targets @ root).T)
    value = -2 * np.log(np.abs(np.diag(triangle))).mean()
    return float(value), scores.along(root @ basis).mean(axis=1)


def difference(one: Scores, other: Scores, targets: Floats, paired: bool = True) -> tuple[float, float]:
    """The criterion of `one` less that of `other`, and its Monte Carlo error. `paired` scores share their subjects."""
    (a, influence_a), (b, influence_b) = criterion(one, targets), criterion(other, targets)
    parts = [influence_a - influence_b] if paired else [influence_a, influence_b]
    return a - b, float(np.sqrt(sum(part.var() / len(part) for part in parts)))


@dataclass(eq=False)
class Exchange:
    """`design` samples at every candidate time in the `arms` and `endpoints` whose schedule is open."""

    scorer: Scorer
    design: Design
    slots: Slots
    arms: list[int]
    endpoint: str | None  # None for all
    parameters: list[str] | None
    progress: Progress
    block: int = _LEAST_BLOCK
    work: float = 0.0
    _subjects: dict[object, tuple[EventTable, Indices]] = field(default_factory=dict)
    _scores: dict[tuple[Choice, int], Scores] = field(default_factory=dict)

    @property
    def targets(self) -> Floats:
        """The derivatives of the parameters that the criterion covers."""
        rows = derivatives(self.scorer)[0]
        if self.parameters is None:
            return np.eye(rows.shape[1])
        # The shares of a mixture add up to 1, so their rows may be dependent.
        chosen = rows.loc[self.parameters].to_numpy()
        chosen = chosen / np.maximum(np.linalg.norm(chosen, axis=1, keepdims=True), 1e-300)
        return np.linalg.svd(chosen)[2][: np.linalg.matrix_rank(chosen, 1e-6)]

    def search(self, effort: float) -> Choice:
        best = self.slots.start()
        pilot = self.score(best, "pilot", _LEAST_BLOCK)
        budget = _WORK * effort
        affordable = budget / (pilot.work / len(pilot)) / (_BLOCKS_PER_SLOT * len(best))
        self.block = int(np.clip(affordable, _LEAST_BLOCK * effort, _MOST_BLOCK * effort)) + 1
        for sweep in range(_SWEEPS):
            before = best
            for moved in before:
                if sweep > 1 and self.work > budget:
                    return best
                best = self.race(best, self.slots.moves(best, moved, wide=sweep < 2, turn=sweep))
            if best == before and sweep:
                break
        return best

    def race(self, holder: Choice, rivals: list[Choice]) -> Choice:
        """The holder runs every stage, and keeps its place unless a rival beats it on all the subjects."""
        targets = self.targets
        for stage, survivors in enumerate(_SURVIVORS):
            own = self.through(holder, stage)
            gaps = {rival: difference(self.through(rival, stage), own, targets) for rival in rivals}
            margin = 1.5 if survivors > 1 else 0.0
            hopeful = [rival for rival, (gap, error) in gaps.items() if gap + margin * error > 0]
            rivals = sorted(hopeful, key=lambda rival: -gaps[rival][0])[:survivors]
            if not rivals:
                return holder
        return rivals[0]

    def through(self, choice: Choice, last: int) -> Scores:
        """The scores of a schedule on the subjects of the stages up to `last`."""
        for stage in range(last + 1):
            if (choice, stage) not in self._scores:
                self._scores[choice, stage] = self.score(choice, stage, self.block * _STAGES[stage])
        return Scores.join(self._scores[choice, stage] for stage in range(last + 1))

    @property
    def n_schedules(self) -> int:
        return len({choice for choice, _ in self._scores})

    def score(self, choice: Choice, purpose: object, subjects: int) -> Scores:
        """Subjects go in parts that fit the limit on rows, however many candidates there are."""
        parts = -(-subjects * max(arm.n_samples for arm in self.design.arms) // 500_000)
        scores = Scores.join(self._score_part(choice, (purpose, part), subjects // parts) for part in range(parts))
        self.work += scores.work
        self.progress.advance(len(scores))
        return scores

    def _score_part(self, choice: Choice, purpose: object, subjects: int) -> Scores:
        if purpose not in self._subjects:
            table, origin = self.scorer.simulated(self.design, subjects, ("search", purpose))
            self._subjects[purpose] = table, self._candidate_of_rows(table, origin)
        table, candidate = self._subjects[purpose]
        shown = (candidate < 0) | np.isin(candidate, choice)
        hidden = replace(table, observed=table.observed & shown, dv=np.where(shown, table.dv, np.nan))
        return self.scorer.scores(hidden, ("search", purpose))

    def _candidate_of_rows(self, table: EventTable, origin: Indices) -> Indices:
        """By row, its position among the candidates, or −1 if the search leaves it alone."""
        arm = np.repeat(np.arange(len(self.design.arms)), [each.subjects for each in self.design.arms])[origin]
        is_open = (table.evid == 0) & np.repeat(np.isin(arm, self.arms), np.diff(table.offsets))
        if self.endpoint is not None:
            is_open &= np.asarray(table.dvid == self.endpoint)
        candidate = np.full(len(table), -1)
        for code in np.unique(table.dvid.codes[is_open]):
            rows = np.flatnonzero(is_open & (table.dvid.codes == code))
            candidate[rows] = np.arange(len(rows)) % len(self.slots.times)
        return candidate
