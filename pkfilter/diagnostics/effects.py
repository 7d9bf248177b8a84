"""Each subject's effects, with their uncertainty and shrinkage."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pkfilter.diagnostics.case import Case
from pkfilter.diagnostics.heavy import law_name, tail_remarks
from pkfilter.display import Tabular
from pkfilter.errors import ModelError
from pkfilter.inference.individuals import individual_table
from pkfilter.likelihood.estimate import estimate
from pkfilter.likelihood.faults import explain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MUCH_SHRINKAGE = 0.3


@dataclass(frozen=True, eq=False, repr=False)
class IndividualEffects(Tabular):
    """`table` has, by ID, the effects' conditional means and SDs, subgroup probabilities and individual parameters.

    `shrinkage` is by effect: 1 − (root mean square of the conditional means) / omega, over subjects with observations.
    """

    table: pd.DataFrame
    shrinkage: pd.DataFrame
    columns: Mapping[str, list[str]]  # of `table`, for each effect: one for each of its occasions
    subgroups: tuple[str, ...]
    notes: tuple[str, ...]
    seed: int

    def heading(self) -> str:
        return f"Effects of {len(self.table):,} subjects, given their data; seed {self.seed}"

    def shown(self) -> pd.DataFrame:
        return self.shrinkage if len(self.shrinkage) else self.table

    def remarks(self) -> list[str]:
        shrunk = self.shrinkage.index[self.shrinkage["shrinkage"] > _MUCH_SHRINKAGE]
        warning = f"Shrinkage is over 30% for {', '.join(shrunk)}: plots of these means say little about the subjects."
        return [warning] * bool(len(shrunk)) + list(self.notes)

    def plot(self) -> Figure:
        """Each effect's conditional means in order, ± 2 SD, and each subgroup's probabilities."""
        from pkfilter.report.individual_plots import plot_effects

        return plot_effects(self)


def individual_effects(
    model: Any, data: Any = None, params: Mapping[str, float] | None = None, *, seed: int | None = None
) -> IndividualEffects:
    """What each subject's data say about its effects, over all its latent paths, and how far that is shrunk."""
    case = Case.of(model, data, params, seed)
    spec = case.spec
    if not spec.blocks and not spec.mixtures:
        raise ModelError("The model has no random effects and no subgroups.")
    found = estimate(case.problem, case.values, "diagnostics")
    if faults := explain(found.tuned.sampler.modes, case.values, found.loglik, found.tally.lost):
        raise ModelError(faults[0])
    table = individual_table(found.tuned, case.values)
    informed = table.iloc[np.unique(case.binding.subject[case.observed])]
    rows, columns = {}, {}
    remaining = iter(table.columns)  # which begin with the means, block by block and effect by effect
    for block in spec.blocks:
        occasions = 1 if block.per is None else case.table.column(block.per).nunique()
        for name, omega in zip(block.names, block.omegas, strict=True):
            columns[name] = own = [next(remaining) for _ in range(occasions)]
            spread = np.sqrt(np.nanmean(informed[own].to_numpy() ** 2))
            doubt = np.sqrt(np.nanmean(informed[[f"{column}_sd" for column in own]].to_numpy() ** 2))
            sd = spec.parameter(omega).value
            rows[name] = (law_name(spec, block), sd, spread, doubt, 1 - spread / sd if sd else np.nan)
    names = ["law", "omega", "spread", "conditional_sd", "shrinkage"]
    shrinkage = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="effect"), names)
    return IndividualEffects(table, shrinkage, columns, tuple(spec.subgroup_names), tail_remarks(spec), case.seed)
