"""What the data say about each subject's effects."""

import numpy as np
import pandas as pd

from pkfilter.filters.grid import Floats
from pkfilter.filters.paths import leaf_values, subgroup_shares, subgroup_table, value_rows
from pkfilter.likelihood.posterior import draw_posterior
from pkfilter.likelihood.tuning import Tuned
from pkfilter.model.evaluate import evaluate_all
from pkfilter.model.expression import Expr, leaf


def individual_table(tuned: Tuned, values: Floats) -> pd.DataFrame:
    """By ID: each effect's conditional mean and SD, each subgroup's probability, and the individual parameters.

    An effect per occasion has a column for each. Individual parameters are at the mean effects, in the likeliest
    subgroup, on the subject's first row. A subject with no observations has the population's values.
    """
    problem = tuned.sampler.modes.problem
    spec, binding, table = problem.spec, problem.binding, problem.table
    n, first_rows = table.n_subjects, table.offsets[:-1]
    # For each column, the row that stands for its occasion in each subject, or −1.
    columns: dict[str, tuple[str, np.ndarray]] = {}
    for block in spec.blocks:
        occasions = {"": first_rows}
        if block.per is not None:
            codes, labels = pd.factorize(table.column(block.per), sort=True)
            occasions = {}
            for code, label in enumerate(labels):
                rows = np.full(n, -1)
                rows[binding.subject[codes == code]] = np.flatnonzero(codes == code)
                occasions[f"_{label:g}" if isinstance(label, float) else f"_{label}"] = rows
        columns |= {name + suffix: (name, rows) for name in block.names for suffix, rows in occasions.items()}
    omegas = {name: values[spec.names.index(o)] for b in spec.blocks for name, o in zip(b.names, b.omegas, strict=True)}
    means = {column: np.where(rows < 0, np.nan, 0.0) for column, (_, rows) in columns.items()}
    sds = {column: np.where(rows < 0, np.nan, omegas[name]) for column, (name, rows) in columns.items()}
    shares = np.tile(subgroup_shares(spec, values), (n, 1))
    for part in draw_posterior(tuned, values):
        subjects, owner = np.unique(part.subject, return_inverse=True)
        for column, (name, rows) in columns.items():
            own = np.where(rows < 0, first_rows, rows)[part.subject]
            lookup = leaf_values(binding, own, part.values, part.normals, np.arange(len(own)))
            effect = np.where(part.weights > 0, lookup(leaf("effect", name)), 0)
            mean = np.bincount(owner, part.weights * effect)
            sd = np.sqrt(np.bincount(owner, part.weights * (effect - mean[owner]) ** 2))
            means[column][subjects], sds[column][subjects] = (
                np.where(rows[subjects] < 0, np.nan, x) for x in (mean, sd)
            )
        shares[subjects] = 0
        np.add.at(shares, (part.subject, part.group), part.weights)
    fallback = leaf_values(binding, first_rows, value_rows(spec, values)[shares.argmax(axis=1)], np.zeros((0, 0)), None)

    def at_means(symbol: Expr) -> Floats:
        if symbol.op != "effect":
            return fallback(symbol)
        result = np.zeros(n)
        for b, block in enumerate(spec.blocks):
            for column, (name, rows) in columns.items():
                if name == symbol.name and name in block.names:
                    same = (rows >= 0) & (binding.slots[rows, b] == binding.slots[first_rows, b])
                    result = np.where(same, means[column], result)
        return result

    frame = dict(means) | {f"{column}_sd": sd for column, sd in sds.items()}
    frame |= {f"p_{name}": p for name, p in zip(spec.subgroup_names, (shares @ subgroup_table(spec)).T, strict=True)}
    parameters = evaluate_all([expr for _, expr in spec.individuals], at_means)
    frame |= {name: np.broadcast_to(value, n) for (name, _), value in zip(spec.individuals, parameters, strict=True)}
    return pd.DataFrame(frame, index=table.subjects)
