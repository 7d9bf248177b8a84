"""`simulate` and `predict`, on the steps that the filters take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.data import names
from pkfilter.data.binding import Binding, Indices
from pkfilter.data.design import Design, as_table
from pkfilter.data.limits import MAX_ROWS, check_size
from pkfilter.data.regimen import counted
from pkfilter.data.table import EventTable
from pkfilter.data.timeline import build_timeline
from pkfilter.errors import ModelError
from pkfilter.filters import population
from pkfilter.filters.grid import Floats, check_scheme, even_grid
from pkfilter.filters.launch import Launcher, resolve_threads
from pkfilter.filters.paths import Paths, place, record_paths, subgroup_shares, subgroup_table, value_rows
from pkfilter.filters.timescales import measure, simulation_grid, still_paths, with_burn_in
from pkfilter.kernels.compiler import compile_model
from pkfilter.kernels.layout import Variant
from pkfilter.kernels.random import derive_all, resolve_seed, stream, subject_keys, uniforms
from pkfilter.model.expression import Column, Expr, leaf
from pkfilter.model.functions import truncate_roots
from pkfilter.model.spec import Spec, as_spec
from pkfilter.model.values import resolve

_TOLERANCE = 1e-6
_EXACT_TOLERANCE = 1e-9


def table_for(spec: Spec, source: Any, seed: int = 0) -> EventTable:
    """The event table of a design or of data. A design's plain list of times samples every endpoint."""
    if isinstance(source, Design) and len(spec.endpoints) > 1:
        for position, arm in enumerate(source.arms):
            if None in arm.times:
                source = source.with_times({endpoint.name: arm.times[None] for endpoint in spec.endpoints}, position)
    return as_table(source, seed)


def path_launcher(
    binding: Binding, values: Floats, dt: float | None = None, scheme: str = "splitting", threads: int | None = None
) -> Launcher:
    """Steps for paths that are recorded at every row."""
    check_scheme(scheme, dt)
    spec, workers = binding.spec, resolve_threads(threads)
    compiled = compile_model(spec, Variant(euler=scheme == "euler"))
    timeline = build_timeline(binding, False, np.ones(len(binding.table), bool))
    if not spec.random_states(starts=False):
        return Launcher(compiled, even_grid(timeline, compiled.layout, _EXACT_TOLERANCE, dt or np.inf), workers)
    typical = np.zeros((binding.table.n_subjects, binding.n_effects.max()))
    scales = measure(still_paths(compiled, timeline, values, workers, typical))
    # The burn-in of a steady state must also serve subjects who are slower than the typical one.
    timeline = with_burn_in(timeline, 3 * scales.longest, False)
    grid = even_grid(timeline, compiled.layout, _TOLERANCE, dt or np.inf)
    return Launcher(compiled, grid if dt else simulation_grid(grid, scales), workers)


@dataclass(frozen=True, eq=False)
class Simulated:
    """Simulated paths at every row. Each array has one entry for each of the paths' entries."""

    paths: Paths
    replicate: Indices
    centres: Floats  # of the observation's law; NaN off the sampling rows
    values: Floats  # before any censoring
    limits: Floats  # of quantification; NaN where there is none


def simulate_paths(
    launcher: Launcher, values: Floats, replicates: int, seed: int, given: Mapping[str, float] | None = None
) -> Simulated:
    """`replicates` new subjects in the place of each of the table's."""
    binding = launcher.grid.timeline.binding
    spec, table, held = binding.spec, binding.table, population.check_given(binding.spec, given)
    check_size("rows to simulate", len(table) * replicates, 10 * MAX_ROWS)
    streams = derive_all(subject_keys(table.subjects), stream(seed, "simulate"))
    subject, replicate = np.divmod(np.arange(table.n_subjects * replicates), replicates)
    keys = derive_all(streams[subject], replicate)
    # The paths of one subject in one subgroup share a job.
    groups = len(subgroup_table(spec))
    job = subject * groups + population.draw_subgroups(spec, values, keys, held)
    order = np.argsort(job, kind="stable")
    subject, replicate, keys = subject[order], replicate[order], keys[order]
    jobs, counts = np.unique(job, return_counts=True)
    normals = population.draw_normals(binding, values, subject, keys, held)
    noise = derive_all(derive_all(streams[jobs // groups], stream("path")), jobs % groups)
    paths = record_paths(launcher, value_rows(spec, values), jobs // groups, jobs % groups, normals, counts, noise)
    paths.refuse_undefined()

    samples = table.evid == 0
    rank = np.cumsum(samples) - np.concatenate([[0], np.cumsum(samples)])[table.offsets[binding.subject]]
    probability = uniforms(derive_all(derive_all(keys, stream("assay"))[paths.path], rank[paths.rows]))
    centres, drawn, limits = (np.full(len(paths.rows), np.nan) for _ in range(3))
    if names.find("LLOQ", list(table.covariates.columns)):
        limits = binding.covariate(Column("LLOQ"), filled=False)[paths.rows]
    for entries, endpoint in endpoint_entries(paths, launcher.grid.timeline.endpoint):
        law = endpoint.law
        centres[entries], *features = paths.evaluate([truncate_roots(x) for x in (law.centre, *law.features)], entries)
        with np.errstate(all="ignore"):
            drawn[entries] = law.quantile(probability[entries], features)
        if endpoint.lloq is not None:
            limits[entries] = paths.evaluate([endpoint.lloq], entries)[0]
        if (bad := np.isnan(drawn[entries])).any():
            raise ModelError(
                f"The law of {endpoint.name} is undefined for {place(binding, paths.rows[entries][bad][0])}."
            )
    return Simulated(paths, replicate[paths.path], centres, drawn, limits)


def endpoint_entries(paths: Paths, endpoint: Indices) -> list[tuple[Indices, Any]]:
    """For each endpoint, the entries of `paths` that sample it."""
    samples = paths.binding.table.evid[paths.rows] == 0
    endpoints = enumerate(paths.binding.spec.endpoints)
    return [(np.flatnonzero(samples & (endpoint[paths.rows] == i)), each) for i, each in endpoints]


def subject_quantities(spec: Spec) -> dict[str, Expr]:
    """What is reported for each subject: effects, subgroups and individual parameters."""
    effects = {name: leaf("effect", name) for name in spec.effect_names}
    return effects | {name: leaf("subgroup", name) for name in spec.subgroup_names} | dict(spec.individuals)


def simulate(
    model: Any,
    design_or_data: Any,
    params: Mapping[str, float] | None = None,
    *,
    replicates: int = 1,
    given: Mapping[str, float] | None = None,
    seed: int | None = None,
    dt: float | None = None,
    scheme: str = "splitting",
    threads: int | None = None,
) -> pd.DataFrame:
    """An event table with new values in DV, and beside them IPRED and the true effects and states.

    Given data, the rows that had a value get one. With several `replicates`, subjects are numbered anew, and REP and
    SOURCE_ID say where each came from. `given` holds effects or subgroups. The seed is in the frame's `attrs`.
    """
    spec, seed, replicates = as_spec(model), resolve_seed(seed), counted(replicates, "replicates")
    table, values = table_for(spec, design_or_data, seed), resolve(spec, params)
    check_size("rows to simulate", len(table) * replicates, MAX_ROWS)
    launcher = path_launcher(Binding(spec, table), values, dt, scheme, threads)
    result = simulate_paths(launcher, values, replicates, seed, given)
    paths = result.paths
    order = np.empty(len(paths.rows), np.int64)
    order[result.replicate * len(table) + paths.rows] = np.arange(len(order))
    rows = paths.rows[order]
    frame = table.to_frame().take(rows).reset_index(drop=True)
    sampled = (table.observed if table.n_observations else table.evid == 0)[rows]
    below = sampled & (result.values < result.limits)[order]
    frame["DV"] = np.where(below, result.limits[order], np.where(sampled, result.values[order], np.nan))
    frame["MDV"] = (~sampled).astype(np.int64)
    if "CENS" in frame or np.isfinite(result.limits).any():
        frame["CENS"] = below.astype(np.int64)
    frame = frame.drop(columns="LIMIT", errors="ignore")
    extra: dict[str, Any] = {}
    if replicates > 1:
        extra = {"REP": result.replicate[order] + 1, "SOURCE_ID": frame["ID"]}
        frame["ID"] = result.replicate[order] * table.n_subjects + paths.binding.subject[rows] + 1
    quantities = subject_quantities(spec)
    truths = [*zip(quantities, paths.evaluate(list(quantities.values())), strict=True)]
    truths += [(state.name, paths.states[:, i]) for i, state in enumerate(spec.states)]
    frame = _with_columns(
        spec, frame, [*extra.items(), ("IPRED", result.centres[order]), *((k, v[order]) for k, v in truths)]
    )
    frame.attrs["seed"] = seed
    return frame


def _with_columns(spec: Spec, frame: pd.DataFrame, columns: list[tuple[str, Any]]) -> pd.DataFrame:
    """Adds columns. A name that the model or the reader would take for an input gets the suffix "_true"."""
    inputs = {c.column.casefold() for c in spec.columns} | {b.per.casefold() for b in spec.blocks if b.per} | {"lloq"}
    added: dict[str, Any] = {}
    for name, values in columns:
        meaning = names.meaning(name)
        misread = bool(meaning) and (meaning not in frame or name == meaning)
        while misread or name.casefold() in inputs or name in added or name.upper() == "C":
            name, misread = f"{name}_true", False
        added[name] = values
    return pd.concat([frame.drop(columns=list(added), errors="ignore"), pd.DataFrame(added)], axis=1)


def typical_centres(spec: Spec, table: EventTable, values: Floats, threads: int | None = None) -> Floats:
    """By row, the centre of the observation's law with no effects and no noise, in the largest subgroup."""
    launcher = path_launcher(Binding(spec.without_noise, table), values, threads=threads)
    timeline, subjects = launcher.grid.timeline, np.arange(table.n_subjects)
    normals = np.zeros((len(subjects), timeline.binding.n_effects.max()))
    paths = record_paths(launcher, value_rows(spec, values), subjects, subgroup_shares(spec, values).argmax(), normals)
    paths.refuse_undefined()
    centres = np.full(len(table), np.nan)
    for entries, endpoint in endpoint_entries(paths, timeline.endpoint):
        centres[paths.rows[entries]] = paths.evaluate([truncate_roots(endpoint.law.centre)], entries)[0]
    return centres


def predict(
    model: Any, data: Any, params: Mapping[str, float] | None = None, *, threads: int | None = None
) -> pd.DataFrame:
    """The rows with EVID = 0, in the data's own order, with PRED: the prediction with no effects and no noise."""
    spec = as_spec(model)
    table = table_for(spec, data)
    frame = table.to_frame().assign(PRED=typical_centres(spec, table, resolve(spec, params), threads))
    rows = np.flatnonzero(table.evid == 0)
    return frame.take(rows[np.argsort(table.position[rows], kind="stable")]).reset_index(drop=True)
